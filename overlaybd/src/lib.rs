//! The overlaybd layer formats: LSMT indexes, stacking and writable layers.
