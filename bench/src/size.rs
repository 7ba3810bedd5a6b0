//! Sizes as people write them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const UNITS: [(char, usize); 3] = [('G', 1 << 30), ('M', 1 << 20), ('K', 1 << 10)];

/// A number of bytes, written as `8`, `4K`, `64M` or `1G`. The units are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size(pub usize);

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Size> {
        let upper = text.to_ascii_uppercase();
        let with_unit = |&(letter, unit)| Some((upper.strip_suffix(letter)?, unit));
        let (digits, unit) = UNITS.iter().find_map(with_unit).unwrap_or((&upper, 1));
        let bytes = digits.parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
        bytes.map(Size).ok_or_else(|| {
            Error::Invalid(format!("{text:?} is not a size; write one like 8, 4K, 64M or 1G"))
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.iter().find(|&&(_, unit)| self.0 > 0 && self.0.is_multiple_of(unit)) {
            Some((letter, unit)) => f.pad(&format!("{}{letter}", self.0 / unit)),
            None => f.pad(&self.0.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_prints_as_it_is_written() {
        let sizes = [("0", 0), ("8", 8), ("1536", 1536), ("4K", 4096), ("64M", 64 << 20)];
        for (text, bytes) in sizes.into_iter().chain([("2G", 2 << 30)]) {
            assert_eq!(text.parse::<Size>().unwrap(), Size(bytes));
            assert_eq!(text.to_lowercase().parse::<Size>().unwrap(), Size(bytes));
            assert_eq!(Size(bytes).to_string(), text);
        }
    }

    #[test]
    fn what_is_no_size_is_refused_by_name() {
        for text in ["", "K", "-8", "1.5M", "4X", "4KK", "4 K", "é", "99999999999999999G"] {
            let error = text.parse::<Size>().unwrap_err().to_string();
            assert!(error.starts_with(&format!("{text:?} is not a size")), "{error}");
        }
    }
}
