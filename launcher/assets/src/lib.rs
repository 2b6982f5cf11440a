//! The guest kernel, the initramfs, the base root filesystem and Firecracker, made once per machine.
