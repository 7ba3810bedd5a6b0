//! Gives the shared library its name for the loader.

fn main() {
    // The ABI only grows, so the number stays.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,librowire.so.1");
    // Our threads may outlast a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
