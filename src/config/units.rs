//! Reading and writing sizes, times and lists. An error is a clause that says what is wrong with the text.

use std::time::Duration;

/// Reads `65536`, `64k`, `64KiB` or `1.5 GB`. `kB`, `MB`, `GB` and `TB` are powers of 1000, the others of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    scaled(text, |unit| match unit {
        "" | "b" => Some(1),
        "k" | "ki" | "kib" => Some(1 << 10),
        "m" | "mi" | "mib" => Some(1 << 20),
        "g" | "gi" | "gib" => Some(1 << 30),
        "t" | "ti" | "tib" => Some(1 << 40),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "tb" => Some(1_000_000_000_000),
        _ => None,
    })
}

/// Reads `30` (seconds), `30s`, `500ms`, `2m` or `1h`.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let milliseconds = scaled(text, |unit| match unit {
        "ms" => Some(1),
        "" | "s" => Some(1_000),
        "m" | "min" => Some(60_000),
        "h" => Some(3_600_000),
        _ => None,
    });
    milliseconds.map(Duration::from_millis)
}

/// A decimal number times its unit, rounded down. Integer arithmetic keeps large sizes exact.
fn scaled(text: &str, factor_of: impl Fn(&str) -> Option<u64>) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c != '.' && !c.is_ascii_digit()).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return Err("it does not start with a number of zero or more".into());
    }
    let unit = unit.trim();
    let factor = factor_of(&unit.to_ascii_lowercase()).ok_or_else(|| format!("{unit:?} is not a unit"))?;
    let fraction = &fraction[..fraction.len().min(18)];
    let digits = format!("{whole}{fraction}").parse::<u128>().ok();
    let value = digits.and_then(|digits| digits.checked_mul(factor.into()));
    let value = value.and_then(|value| u64::try_from(value / 10u128.pow(fraction.len() as u32)).ok());
    value.ok_or_else(|| "it is too large".into())
}

/// Writes a size in the largest binary unit that shows it exactly.
pub fn format_size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let exact = units.into_iter().find(|&(shift, _)| bytes != 0 && bytes.trailing_zeros() >= shift);
    exact.map_or_else(|| format!("{bytes} B"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

pub(super) fn format_time(time: Duration) -> String {
    if time.subsec_millis() == 0 { format!("{} s", time.as_secs()) } else { format!("{} ms", time.as_millis()) }
}

/// Splits a list at its commas, and says whether a leading `^` makes it a list of exclusions.
pub(super) fn list(text: &str) -> Result<(bool, Vec<&str>), String> {
    let excluding = text.starts_with('^');
    let mut items = Vec::new();
    for item in text.split(',').map(str::trim) {
        if item.starts_with('^') && !excluding {
            return Err("^ applies to the whole list, so it must come first".into());
        }
        items.extend(Some(item.trim_start_matches('^').trim()).filter(|item| !item.is_empty()));
    }
    if items.is_empty() { Err("it names nothing".into()) } else { Ok((excluding, items)) }
}
