//! Prints the manual's page of settings, for `make docs`.

fn main() {
    print!("{}", aenv_settings::reference_page());
}
