//! OCI images to ext4 to layers, and back out.
