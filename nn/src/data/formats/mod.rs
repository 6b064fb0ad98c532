//! One reader for each kind of file.

pub mod array;
#[cfg(feature = "download")]
pub mod download;
pub mod idx;
pub mod images;
pub mod mnist;
pub mod npz;
pub mod table;
