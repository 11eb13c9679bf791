//! Links the library so that it starts first, and quickly.

fn main() {
    // Another library's constructor may start a thread, whose calls would not be intercepted.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst");
    // Loading the shared unwinder would take longer than all the rest of the start.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
