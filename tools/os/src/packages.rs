//! The names of packages, for advice on what to install.

use std::fs;

const TABLE: &str = include_str!("packages.txt");

/// What this machine's distribution calls a Debian package, or else the Debian name.
pub fn name(debian: &str) -> &str {
    let read = |path| fs::read_to_string(path).ok();
    let os_release = read("/etc/os-release").or_else(|| read("/usr/lib/os-release"));
    name_on(&os_release.unwrap_or_default(), debian).unwrap_or(debian)
}

fn name_on(os_release: &str, debian: &str) -> Option<&'static str> {
    let value = |key| os_release.lines().find_map(|line| line.strip_prefix(key));
    let values = ["ID=", "ID_LIKE="].into_iter().filter_map(value);
    let mut ids = values.flat_map(|list| list.trim_matches(['"', '\'']).split(' '));
    let mut rows = TABLE.lines().filter(|line| !line.starts_with('#')).map(str::split_whitespace);
    let head = rows.next()?;
    let column = ids.find_map(|id| head.clone().position(|it| it == id))?;
    rows.find(|row| row.clone().next() == Some(debian))?.nth(column)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_derived_distribution_has_the_names_of_its_parent() {
        let systems = [
            "NAME=x\nVERSION_ID=9\nID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"",
            "ID=ubuntu\nID_LIKE=debian",
            "ID=arch",
            "ID=nixos",
            "",
        ];
        let names = [Some("shadow-utils"), Some("uidmap"), Some("shadow"), None, None];
        assert_eq!(systems.map(|it| name_on(it, "uidmap")), names);
        assert_eq!(name_on("ID=arch", "mmdebstrap"), None);
    }
}
