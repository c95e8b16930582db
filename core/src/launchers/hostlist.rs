//! Slurm's notation for many hosts, such as `n[01-04,9],gpu[1-2]-ib`.

/// As in the DNS.
const LONGEST_NAME: usize = 255;

/// The parts of `list` between those commas that are outside brackets.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    list.split(move |letter| {
        inside = letter == '[' || inside && letter != ']';
        letter == ',' && !inside
    })
}

/// The names that one such part stands for, in order. More than `limit` are an error.
pub fn expand(pattern: &str, limit: usize) -> Result<Vec<String>, String> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    // All names grow alike, but for a few digits.
    let check_length = |names: &[String], more: &str| match names[0].len() + more.len() {
        ..=LONGEST_NAME => Ok(()),
        _ => Err(format!("a name has at most {LONGEST_NAME} bytes")),
    };
    while let Some((before, after)) = rest.split_once('[') {
        check_length(&names, before)?;
        let (ranges, after) = after.split_once(']').ok_or("a `[` is not closed")?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (low, high) =
                number(first).zip(number(last)).filter(|(low, high)| low <= high).ok_or_else(
                    || format!("`{range:.40}` is not a number or a rising range, as in n[01-04,9]"),
                )?;
            if (numbers.len() as u64 + u64::from(high - low) + 1) * names.len() as u64
                > limit as u64
            {
                return Err(format!("it stands for more than {limit} hosts"));
            }
            numbers.extend(
                (low..=high).map(|number| format!("{number:0width$}", width = first.len())),
            );
        }
        let extended = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}")));
        (names, rest) = (extended.collect(), after);
    }
    check_length(&names, rest)?;
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn number(digits: &str) -> Option<u32> {
    digits.parse().ok().filter(|_| digits.len() <= 32 && !digits.starts_with('+'))
}
