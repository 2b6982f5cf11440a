//! What `aenv start` asks for.

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};
use serde_json::{Map, Value, json};

#[derive(clap::Args)]
pub struct Wish {
    /// A template, an image or a snapshot
    name: String,
    /// Start from its disk alone, and import it from its registry if the store lacks it
    #[arg(long)]
    pub cold: bool,
    /// How many CPUs
    #[arg(long, value_name = "COUNT")]
    cpu: Option<u32>,
    /// Such as 2GiB; a bare number is MiB
    #[arg(long, visible_alias = "memory", value_name = "SIZE", value_parser = mebibytes)]
    mem: Option<u64>,
    /// The most that its root filesystem may hold
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    disk: Option<u64>,
    /// A variable for its commands; with no value, the one that it has here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// A label, by which `aenv job` finds it; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// A further drive: path=/data[,from=IMAGE][,folder=DIR][,size=SIZE][,ro|rw]
    #[arg(long, value_name = "OPTIONS", value_parser = drive)]
    drive: Vec<Value>,
    /// Let it reach nothing outside
    #[arg(long)]
    no_internet: bool,
    /// How many of the host's CPUs it may keep busy, such as 0.5
    #[arg(long, value_name = "CPUS")]
    cpu_limit: Option<f64>,
    /// The most that each of its drives moves in a second, such as 50MiB
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    disk_rate: Option<u64>,
    /// The most that it sends to the outside in a second, and that it receives
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    network_rate: Option<u64>,
}

impl Wish {
    pub fn into_body(mut self, timeout_seconds: u32, memory: bool) -> Value {
        let map = |pairs: Vec<(String, String)>| {
            pairs.into_iter().map(|(k, v)| (k, v.into())).collect::<Map<_, _>>()
        };
        for (drive, letter) in self.drive.iter_mut().zip('b'..) {
            let path = drive["mountPath"].as_str().unwrap_or_default();
            let name: String = path.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
            drive["driveID"] = format!("{name}-{letter}").into();
        }
        json!({
            (if self.cold { "image" } else { "templateID" }): self.name,
            "timeout": timeout_seconds,
            "autoPause": true,
            "memory": memory,
            "cpuCount": self.cpu,
            "memoryMB": self.mem,
            "diskSizeMB": self.disk,
            "envVars": map(self.env),
            "metadata": map(self.metadata),
            "attachedDrives": self.drive,
            "allow_internet_access": !self.no_internet,
            "limits": {
                "cpu": self.cpu_limit,
                "diskBytesPerSecond": self.disk_rate.map(|mib| mib.saturating_mul(1 << 20)),
                "networkBytesPerSecond": self.network_rate.map(|mib| mib.saturating_mul(1 << 20)),
            },
        })
    }
}

/// `2G` is read as people who size machines mean it, in powers of two.
pub fn mebibytes(text: &str) -> Result<u64> {
    let upper = text.trim().to_uppercase();
    let stem = upper.trim_end_matches(['I', 'B']);
    let size = match stem.ends_with(['K', 'M', 'G', 'T']) {
        true => format!("{stem}iB").parse::<ByteSize>().ok().map(|size| size.0 >> 20),
        false => upper.parse().ok(),
    };
    size.context("it is not a size, such as 512MiB or 2GiB")
}

/// Such as `300`, `90s`, `2h` or `7d`.
pub fn seconds(text: &str) -> Result<u32> {
    let with_units = || {
        let span = text.trim().parse::<Span>().ok()?;
        span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.as_secs().try_into().ok()
    };
    text.trim()
        .parse()
        .ok()
        .or_else(with_units)
        .context("it is not a length of time, such as 300, 90s, 2h or 7d")
}

pub fn pair(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).context("it has no `=`")
}

fn variable(text: &str) -> Result<(String, String)> {
    pair(text)
        .or_else(|_| Ok((text.into(), std::env::var(text).context("it has no `=`, and is not set here")?)))
}

fn drive(text: &str) -> Result<Value> {
    let mut drive = json!({});
    for option in text.split(',') {
        match option.split_once('=').unwrap_or((option, "")) {
            ("path", path) => drive["mountPath"] = path.into(),
            ("from", image) => drive["source"] = json!({ "image": image }),
            ("folder", folder) => drive["subPath"] = folder.into(),
            ("size", size) => drive["diskSizeMB"] = mebibytes(size)?.into(),
            (mode @ ("ro" | "rw"), "") => drive["readOnly"] = (mode == "ro").into(),
            _ => bail!("{option:?} is none of path=, from=, folder=, size=, ro and rw"),
        }
    }
    drive.get("mountPath").context("it has no path=")?;
    Ok(drive)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_in_their_usual_spellings() {
        for text in ["1536", "1536m", "1536MB", "1.5G", "1.5 GiB"] {
            assert_eq!(super::mebibytes(text).unwrap(), 1536, "{text}");
        }
        assert!(["", "G", "-1", "12B", "much"].iter().all(|text| super::mebibytes(text).is_err()));
    }
}
