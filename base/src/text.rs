//! Keeping users' text from acting on a terminal.

/// Controls, and the marks that reorder what follows them.
fn is_active(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escaped(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_active(letter) && !kept.contains(&letter) {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// `text`, with its control characters spelled out. Line feeds and tabs stay.
pub fn printable(text: &str) -> String {
    escaped(text, &['\n', '\t'])
}

/// The same, on one line.
pub fn printable_line(text: &str) -> String {
    escaped(text, &[])
}
