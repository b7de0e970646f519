//! What a process uses, from Linux's /proc.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

const MIB: f64 = (1 << 20) as f64;

fn read(pid: u32, file: &str) -> Result<String> {
    fs::read_to_string(format!("/proc/{pid}/{file}")).with_context(|| format!("cannot read /proc/{pid}/{file}"))
}

/// Seconds of CPU, user and system, in all of its threads.
pub fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = read(pid, "stat")?;
    // The name may hold spaces, so count from its end: utime and stime are the 12th and 13th fields after it.
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    let ticks: u64 = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u64>).sum::<Result<_, _>>()?;
    Ok(ticks as f64 / rustix::param::clock_ticks_per_second() as f64)
}

fn status_mib(pid: u32, key: &str) -> Result<f64> {
    let status = read(pid, "status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<f64>().ok());
    Ok(kib.with_context(|| format!("process {pid} has ended"))? * 1024.0 / MIB)
}

/// Its resident memory now.
pub fn resident_mib(pid: u32) -> Result<f64> {
    status_mib(pid, "VmRSS:")
}

/// The most resident memory that it has had.
pub fn peak_mib(pid: u32) -> Result<f64> {
    status_mib(pid, "VmHWM:")
}

/// What it has read from files, whether or not the operating system had that cached.
pub(crate) fn read_mib(pid: u32) -> Result<f64> {
    let io = read(pid, "io")?;
    let bytes = io.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<f64>().ok());
    Ok(bytes.with_context(|| format!("/proc/{pid}/io has no count of the bytes read"))? / MIB)
}

/// The size of the files in a folder, which may be changing.
pub fn disk_mib(folder: &Path) -> f64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => disk_mib(&entry.path()),
        Ok(metadata) => metadata.len() as f64 / MIB,
        Err(_) => 0.0,
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}
