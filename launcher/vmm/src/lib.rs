//! Firecracker and QEMU behind one interface, and the slots that they run in.
