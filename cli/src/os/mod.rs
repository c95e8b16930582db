//! Every system call and all `unsafe` code of the program.

pub mod abstract_socket;
pub mod child;
pub mod devices;
pub mod environments;
pub mod files;
pub mod input;
pub mod limits;
pub mod process_tree;
pub mod signals;
pub mod topology;

pub use rustix::process::Pid;
