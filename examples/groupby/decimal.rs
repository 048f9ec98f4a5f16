//! Numbers as whole millionths, whose sums do not depend on the order of adding.

pub const PLACES: i8 = 6;
pub const ONE: i128 = 10i128.pow(PLACES as u32);

/// Doubles hold every integer up to here, and no realistic count of such values overflows a sum.
const LIMIT: f64 = 9e15;

/// What spreadsheets, R, pandas and databases write where a value is missing.
const MISSING: [&str; 8] = ["", "NA", "N/A", "#N/A", "NaN", "null", "None", "\\N"];
/// Marks between groups of thousands that are never a decimal mark.
const GROUP_MARKS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

pub struct Number {
    pub millionths: i128,
    /// Whether the cell had digits beyond the sixth decimal place that matter.
    pub is_rounded: bool,
}

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| word.eq_ignore_ascii_case(cell))
}

/// The value of a cell, or what is wrong with it.
pub fn parse(cell: &str, decimal_comma: bool) -> Result<Number, &'static str> {
    match cell.parse().ok().filter(|_| !decimal_comma).map_or_else(|| parse_localised(cell, decimal_comma), Ok)? {
        number if number.abs() < LIMIT => {
            let fraction = number.fract() * ONE as f64;
            // A double's own error, as in 0.30000000000000004, is no loss.
            let noise = 4.0 * f64::EPSILON * number.abs() * ONE as f64;
            let millionths = number.trunc() as i128 * ONE + fraction.round() as i128;
            Ok(Number { millionths, is_rounded: (fraction - fraction.round()).abs() > noise })
        }
        number if number.is_finite() => Err("is too large: values must lie within ±9e15"),
        _ => Err(NO_NUMBER),
    }
}

const NO_NUMBER: &str =
    "is not a plain number; leave the cell empty if it has no value, or choose a column with --value";

/// Reads `1,234.5`, or with `decimal_comma` `1.234,5`. Thousands must come in threes, so `1.5` is never read as 15.
fn parse_localised(cell: &str, decimal_comma: bool) -> Result<f64, &'static str> {
    let (mark, group_mark, misplaced) = match decimal_comma {
        true => {
            (',', '.', "has a point that does not separate thousands; if it is the decimal mark, drop --decimal-comma")
        }
        false => {
            ('.', ',', "has a comma; give --decimal-comma if that is the decimal mark, or remove thousands separators")
        }
    };
    let cell = cell.replace('−', "-");
    let (whole, fraction) = cell.split_once(mark).map_or((&*cell, None), |(whole, fraction)| (whole, Some(fraction)));
    let groups: Vec<_> = whole.split(|c| c == group_mark || GROUP_MARKS.contains(&c)).collect();
    let first = groups[0].trim_start_matches(['+', '-']);
    let in_threes =
        (1..=3).contains(&first.len()) && !first.starts_with('0') && groups[1..].iter().all(|it| it.len() == 3);
    // Unless an option has settled it, 1,234 may be a little over one as well as over a thousand.
    let is_ambiguous = !decimal_comma && fraction.is_none() && whole.matches(',').count() == 1;
    let number = match fraction {
        Some(fraction) => format!("{}.{fraction}", groups.concat()).parse().ok(),
        None => groups.concat().parse().ok(),
    };
    let has_only_digits = cell.chars().all(|c| c.is_ascii_digit() || "+-.,".contains(c) || GROUP_MARKS.contains(&c));
    let fault = if cell.contains(group_mark) && has_only_digits { misplaced } else { NO_NUMBER };
    number.filter(|_| groups.len() == 1 || (in_threes && !is_ambiguous)).ok_or(fault)
}

pub fn format(value: i128) -> String {
    let sign = if value < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:0places$}", value.abs() / ONE, value.abs() % ONE, places = PLACES as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_string()
}
