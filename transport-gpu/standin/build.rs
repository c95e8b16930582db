//! Names the library as the driver, so that once it is loaded, `dlopen("libcuda.so")` finds it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcuda.so");
}
