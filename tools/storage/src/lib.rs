//! The aenv-image and aenv-cache commands.
