//! A guest kernel of the operator's, in place of Debian's.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::During;
use crate::shelf::digest_of;
use crate::{Error, Kernel, Result};

impl Kernel {
    /// The shells stay. Without `modules`, the kernel must have its drivers built in.
    pub fn replaced_by(self, vmlinux: &Path, modules: Option<&Path>) -> Result<Self> {
        let mut magic = Vec::new();
        File::open(vmlinux).and_then(|file| file.take(4).read_to_end(&mut magic)).during("read", vmlinux)?;
        if magic != b"\x7fELF" {
            return Err(Error::UnfitKernel(vmlinux.to_owned()));
        }
        let list = modules.map(|tree| tree.join("modules.order"));
        let files: Vec<_> = [vmlinux, &self.busybox, &self.bash].into_iter().chain(list.as_deref()).collect();
        Ok(Self {
            digest: digest_of(&files)?,
            release: format!("from {}", vmlinux.display()),
            vmlinuz: vmlinux.to_owned(),
            vmlinux: vmlinux.to_owned(),
            modules: modules.map(Into::into),
            ..self
        })
    }
}
