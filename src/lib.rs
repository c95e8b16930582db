//! Message passing for Rust programs that run as many processes.
