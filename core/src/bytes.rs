//! Sizes as people write and read them.

use std::fmt;
use std::str::FromStr;

use crate::{Error, error};

/// An amount of memory. It parses from text such as `128MiB` or `1.5GB`, and prints in binary units.
///
/// ```
/// # use tare_core as tare;
/// let budget: tare::Bytes = "1.5 MiB".parse()?;
/// assert_eq!(budget, tare::Bytes(1_572_864));
/// assert_eq!(budget.to_string(), "1.50 MiB");
/// # Ok::<(), tare::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub usize);

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refusal = || error!(Invalid, "'{text}' is not a size; write one such as 128MiB, 1.5GB or 1000000B");
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number: f64 = number.trim().parse().map_err(|_| refusal())?;
        let unit = unit.trim().to_ascii_lowercase();
        let power = |prefix: &str| (1..).zip(["k", "m", "g", "t"]).find(|(_, name)| *name == prefix).map(|(n, _)| n);
        let scale = match (unit.strip_suffix("ib"), unit.strip_suffix('b')) {
            _ if unit.is_empty() || unit == "b" => Some(1.0),
            (Some(prefix), _) => power(prefix).map(|n| 1024f64.powi(n)),
            (_, Some(prefix)) => power(prefix).map(|n| 1000f64.powi(n)),
            _ => None,
        };
        let bytes = (number * scale.ok_or_else(refusal)?).round();
        if (0.0..usize::MAX as f64).contains(&bytes) { Ok(Self(bytes as usize)) } else { Err(refusal()) }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        match self.0.max(1).ilog2() as usize / 10 {
            0 => f.pad(&format!("{} B", self.0)),
            power => f.pad(&format!("{:.2} {}", self.0 as f64 / 1024f64.powi(power as i32), UNITS[power])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_binary_and_decimal_units() {
        for (text, bytes) in [("128MiB", 128 << 20), ("1.5GB", 1_500_000_000), (" 2 kib ", 2048), ("77", 77)] {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
    }

    #[test]
    fn refuses_what_is_not_a_size() {
        for text in ["", "MiB", "-1MB", "12M", "1,5GB", "nan", "99999999999TiB"] {
            assert!(text.parse::<Bytes>().unwrap_err().to_string().contains("not a size"), "{text}");
        }
    }
}
