//! Links the library so that its constructor runs first, and so that it loads quickly.

fn main() {
    // Otherwise another library's constructor could start a thread first, whose calls would not be
    // intercepted.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,initfirst");
    // Link the unwinder statically. Loading the shared one would take longer than all the rest of
    // the start.
    println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
}
