//! The guest's kernels, as `--kernel` names them.

use std::ffi::OsStr;
use std::fmt;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser, ValueParserFactory};

/// A series of Linux's releases, such as 6.12.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series(u32, u32);

impl Series {
    /// Those on which the kernel host has been run. It may compile for another, and yet break a
    /// rule that has changed there.
    pub const TESTED: [Series; 3] = [Series(6, 12), Series(7, 2), Series(7, 3)];
    const FIRST_FOR_SCHEDULERS: Series = Series(7, 3);

    /// The series of a release, as `uname -r` prints that.
    pub fn of(release: &str) -> Option<Series> {
        let (major, rest) = release.split_once('.')?;
        let minor = rest.split(|it: char| !it.is_ascii_digit()).next()?;
        Some(Series(major.parse().ok()?, minor.parse().ok()?))
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A kernel for the guest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kernel {
    /// The kernel of the Debian release.
    #[default]
    Stable,
    /// The kernel in Debian's backports.
    Latest,
    /// One of those two if it is of this series, and else the newest such kernel that Debian has.
    Of(Series),
}

impl Kernel {
    /// The kernels that every guest has, the older first.
    pub const ALL: [Self; 2] = [Self::Stable, Self::Latest];

    /// Whether it can run scheduling policies, which need a recent sched_ext.
    pub fn has_sched_ext(self) -> bool {
        match self {
            Self::Stable => false,
            Self::Latest => true,
            Self::Of(series) => series >= Series::FIRST_FOR_SCHEDULERS,
        }
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let named = Self::ALL.into_iter().find(|kernel| kernel.to_string() == text);
        let numbered = Series::of(text).filter(|series| series.to_string() == text).map(Self::Of);
        named.or(numbered).ok_or("give stable, latest or a series such as 7.2")
    }
}

/// Gives the name that `--kernel` takes.
impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stable => f.write_str("stable"),
            Self::Latest => f.write_str("latest"),
            Self::Of(series) => series.fmt(f),
        }
    }
}

/// Takes any series, and offers the two names to the help and to completion.
#[derive(Clone)]
pub struct Parser;

impl ValueParserFactory for Kernel {
    type Parser = Parser;

    fn value_parser() -> Parser {
        Parser
    }
}

impl TypedValueParser for Parser {
    type Value = Kernel;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Kernel, clap::Error> {
        StringValueParser::new().try_map(|text| Kernel::parse(&text)).parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(["stable", "latest"].into_iter().map(PossibleValue::new)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_is_a_name_or_a_series() {
        for text in ["stable", "latest", "6.1", "6.12", "10.0"] {
            assert_eq!(Kernel::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "7", "7.", "7.2.9", "7.2-rc1", "+7.2", "7.02", "7.2; ls", "new"] {
            assert!(Kernel::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_release_belongs_to_one_series() {
        let releases = ["6.12.117+deb13-amd64", "6.1.0-9", "7.3-rc1", "odd"];
        let series = [Some(Series(6, 12)), Some(Series(6, 1)), Some(Series(7, 3)), None];
        assert_eq!(releases.map(Series::of), series);
    }
}
