//! The settings that every host program shares, from flags, the environment and one file.
