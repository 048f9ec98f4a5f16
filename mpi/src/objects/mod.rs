//! What the program's handles stand for.

pub mod attribute;
pub mod buffered;
pub mod comm;
pub mod errhandler;
pub mod file;
pub mod forming;
pub mod generalized;
pub mod group;
pub mod handle;
pub mod info;
pub mod op;
pub mod request;
pub mod topology;
