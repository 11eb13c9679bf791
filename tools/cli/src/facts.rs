//! What `status` and `metrics` say about a mount's volume. What is not known is `null` in JSON.

use std::collections::BTreeMap;

use serde::Serialize;
use wappa_os::{mount_table, size, volume};

use crate::scrub::LastScrub;
use crate::status;

#[derive(Serialize)]
pub struct Facts {
    pub size_bytes: Option<u64>,
    /// What files may still take, as `df` gives it.
    pub free_bytes: Option<u64>,
    pub files: Option<u64>,
    pub label: Option<String>,
    pub uuid: Option<String>,
    /// Each counter `KIND_errors`, by its kind.
    pub errors: BTreeMap<String, u64>,
    pub last_scrub: Option<LastScrub>,
}

impl Facts {
    pub fn of(mount: &mount_table::Entry, description: &str) -> Facts {
        // Without a device, the answers may have to come over a network.
        let asks_kernel = mount.fuse_owner.is_none() && !mount.device.starts_with("0:");
        let from_kernel = asks_kernel.then(|| volume::describe_mounted(mount)).flatten();
        let lines = from_kernel.as_deref().unwrap_or(description);
        let get = |key| status::field(lines, &format!("{}{key}", volume::PREFIX));
        let number = |key| get(key)?.parse().ok();
        let label = get("label_hex").and_then(|hex| volume::parse_label(&hex));
        // It becomes a file's name, and another user's server may have sent it.
        let uuid = get("uuid").filter(|it| it.chars().all(|c| c == '-' || c.is_ascii_hexdigit()));
        let errors = |(key, value): (&str, &str)| {
            let kind = key.strip_prefix("counter.")?.strip_suffix("_errors")?;
            Some((kind.to_owned(), value.parse().ok()?))
        };
        Facts {
            size_bytes: number("size_bytes"),
            free_bytes: number("free_bytes"),
            files: number("files"),
            label: label.map(|label| String::from_utf8_lossy(&label).into_owned()),
            errors: status::fields(description).filter_map(errors).collect(),
            last_scrub: uuid.as_deref().and_then(LastScrub::of),
            uuid,
        }
    }

    /// The keys and values for a person. The errors are among the counters.
    pub fn lines(&self) -> impl Iterator<Item = (&'static str, String)> {
        let percent =
            |free: u64| Some(u128::from(free) * 100 / u128::from(self.size_bytes?).max(1));
        let free = |bytes| Some(format!("{} ({}%)", size::show(bytes), percent(bytes)?));
        let lines = [
            ("label", self.label.clone().filter(|label| !label.is_empty())),
            ("uuid", self.uuid.clone()),
            ("size", self.size_bytes.map(size::show)),
            ("free", self.free_bytes.and_then(free)),
            ("files", self.files.map(|files| files.to_string())),
            ("last_scrub", self.last_scrub.as_ref().map(LastScrub::describe)),
        ];
        lines.into_iter().filter_map(|(key, value)| Some((key, value?)))
    }
}
