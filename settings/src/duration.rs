//! Lengths of time as people write them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// Such as `90s`, `10m`, `1h30m` or `7d`. A number alone is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let with_units = || {
        let span: Span = text.trim().parse().ok()?;
        span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
    };
    let parsed = text.trim().parse().map(Duration::from_secs).ok().or_else(with_units);
    parsed.ok_or_else(|| format!("{text:?} is not a length of time, such as 90s, 10m, 1h30m or 7d"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_parse() {
        for (text, seconds) in
            [("0", 0), ("0s", 0), (" 90 ", 90), ("10m", 600), ("1h 30m", 5400), ("2d", 172_800)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)));
        }
        for text in ["", "-1s", "soon", "1 month"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
