//! Numbers as whole millionths, whose sums do not depend on the order of adding.

pub const PLACES: i8 = 6;
pub const ONE: i128 = 10i128.pow(PLACES as u32);

/// Doubles hold every integer up to here, and no realistic count of such values overflows a sum.
const LIMIT: f64 = 9e15;

/// The value of a cell, or what is wrong with it.
pub fn parse(cell: &str, decimal_comma: bool) -> Result<i128, &'static str> {
    let number = match decimal_comma {
        true if cell.contains('.') => return Err("has a point, but --decimal-comma was given"),
        true => cell.replace(',', ".").parse::<f64>(),
        false if cell.contains(',') => {
            return Err(
                "has a comma; give --decimal-comma if that is the decimal mark, or remove thousands separators",
            );
        }
        false => cell.parse(),
    };
    match number {
        Ok(number) if number.abs() < LIMIT => {
            Ok(number.trunc() as i128 * ONE + (number.fract() * ONE as f64).round() as i128)
        }
        Ok(number) if number.is_finite() => Err("is too large: values must lie within ±9e15"),
        _ => Err("is not a plain number; leave the cell empty if it has no value, or choose a column with --value"),
    }
}

pub fn format(value: i128) -> String {
    let sign = if value < 0 { "-" } else { "" };
    let text = format!("{sign}{}.{:0places$}", value.abs() / ONE, value.abs() % ONE, places = PLACES as usize);
    text.trim_end_matches('0').trim_end_matches('.').to_string()
}
