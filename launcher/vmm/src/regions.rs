//! Where in a VMM's process the guest's memory is.
//!
//! It is found before the guest first runs, since Firecracker later maps anonymous memory over whatever the
//! balloon is given, and then nothing may be left to tell by. It is kept in the slot, for the next server.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Step, blocking};
use crate::{Result, Slot};

pub type Regions = Vec<Range<u64>>;

/// Outside the jail, so the VMM cannot change it.
const FILE: &str = "regions-v1";

/// Finds the process's mappings of the memory file, in the file's order, and records them.
pub async fn record(slot: &Slot, pid: u32, memory_file: PathBuf) -> Result<Regions> {
    let path = slot.dir.join(FILE);
    let record = move || {
        let regions = find(pid, &memory_file)?;
        fs::write(path, serde_json::to_vec(&regions)?).map(|()| regions)
    };
    blocking(move || record().step("find the guest's memory in the VMM")).await
}

/// `None` if none were recorded.
pub fn recall(slot: &Slot) -> Result<Option<Regions>> {
    match fs::read(slot.dir.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)).step("recall the guest's memory"),
    }
}

fn find(pid: u32, memory_file: &Path) -> io::Result<Regions> {
    let (file, maps) = (fs::metadata(memory_file)?, fs::read(format!("/proc/{pid}/maps"))?);
    let mut mappings: Vec<_> =
        String::from_utf8_lossy(&maps).lines().filter_map(|line| parse(line, file.ino())).collect();
    mappings.sort_by_key(|(offset, _)| *offset);
    let end =
        mappings.iter().try_fold(0, |end, (offset, at)| (*offset == end).then(|| end + at.end - at.start));
    if end != Some(file.len()) {
        return Err(io::Error::other("it does not map the whole memory file just once"));
    }
    Ok(mappings.into_iter().map(|(_, addresses)| addresses).collect())
}

/// A line reads `7f00-7f80 rw-p 00000000 00:2a 1234 /path`. Gives the offset in the file, and the addresses.
fn parse(line: &str, inode: u64) -> Option<(u64, Range<u64>)> {
    let [range, "rw-p", offset, _, number] = line.split_ascii_whitespace().take(5).collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let (start, end) = range.split_once('-')?;
    (number.parse() == Ok(inode)).then_some((hex(offset)?, hex(start)?..hex(end)?))
}
