//! Every Linux-only call and all `unsafe` code of the program.

pub mod abstract_socket;
pub mod child;

pub mod devices;
pub mod environments;
pub mod process_tree;
pub mod signals;
pub mod topology;
