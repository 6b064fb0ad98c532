//! What the text of one cell stands for.

use crate::data::folded;

/// A finite number, with a decimal point or comma.
pub fn number(cell: &str) -> Option<f64> {
    let value = cell.parse::<f64>().ok().or_else(|| {
        let is_foreign = cell.contains([',', '\u{2212}']);
        is_foreign.then(|| cell.replace(',', ".").replace('\u{2212}', "-").parse().ok())?
    });
    value.filter(|value| value.is_finite())
}

/// A number, or 1 and 0 for true and false.
pub fn quantity(cell: &str) -> Option<f64> {
    let truth = || ["false", "true"].iter().position(|word| word.eq_ignore_ascii_case(cell));
    number(cell).or_else(|| truth().map(|truth| truth as f64))
}

/// Whether it says that the value is missing.
pub fn is_gap(cell: &str) -> bool {
    ["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null"].iter().any(|gap| gap.eq_ignore_ascii_case(cell))
}

/// Whether it says so among numbers. Among words, these may be words.
pub fn is_missing_number(cell: &str) -> bool {
    is_gap(cell) || ["-", ".", "none", "n.a."].iter().any(|gap| gap.eq_ignore_ascii_case(cell))
}

/// Whether a number reads like `1,234`, with this `mark`.
pub fn is_thousands(cell: &str, mark: char) -> bool {
    let is_group = |digits: &str| digits.len() == 3 && digits.bytes().all(|byte| byte.is_ascii_digit());
    let parts = cell.trim_start_matches(['-', '+', '\u{2212}']).split_once(mark);
    parts.is_some_and(|(whole, rest)| (1..=3).contains(&whole.len()) && !whole.starts_with('0') && is_group(rest))
}

/// Whether it is a number that is written for people, such as `$1,200.50`, `1 200`, `12%` or `5.1 kg`.
pub fn is_dressed_number(cell: &str) -> bool {
    let before_unit = cell.trim_end_matches(|c: char| c.is_alphabetic() || "°/²³".contains(c));
    // `12A` is as likely a code.
    let cell = if before_unit.contains([' ', '.', ',']) { before_unit } else { cell };
    let bare = cell.trim_matches(|c: char| c.is_whitespace() || "$€£¥%()+-".contains(c));
    let mut groups = bare.split([',', '.', '\'', '’', ' ', '\u{a0}', '\u{202f}']);
    let are_digits = groups.clone().all(|group| !group.is_empty() && group.bytes().all(|byte| byte.is_ascii_digit()));
    // The groups of a date or a version are not in threes.
    groups.next_back();
    are_digits && groups.skip(1).all(|group| group.len() == 3)
}

/// One spelling for a word in any case, and for a number however it is written.
pub fn word(cell: &str) -> String {
    number(cell).map_or_else(|| folded(cell), |number| number.to_string())
}
