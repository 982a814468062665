//! Image names: `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`.

#[derive(Debug, PartialEq, Eq)]
pub struct Reference<'a> {
    /// `None` leaves it to the container runtime.
    pub registry: Option<&'a str>,
    pub repository: String,
    /// The digest if there is one, or else the tag.
    pub version: &'a str,
}

impl<'a> Reference<'a> {
    pub fn parse(image: &'a str) -> Self {
        let is_host = |it: &str| it.contains(['.', ':']) || it == "localhost";
        let (registry, rest) = match image.split_once('/') {
            Some((first, rest)) if is_host(first) => (Some(first), rest),
            _ => (None, image),
        };
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |it| (it.0, Some(it.1)));
        let (path, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let prefix = if registry.is_none() && !path.contains('/') { "library/" } else { "" };
        Self { registry, repository: format!("{prefix}{path}"), version: digest.unwrap_or(tag) }
    }

    /// The same for every way to write the name.
    pub fn key(&self) -> String {
        format!("{}/{}@{}", self.registry.unwrap_or_default(), self.repository, self.version)
    }

    /// The keys of the names that a stored image may answer to. A runtime stores each under a
    /// registry, even if the pod named none.
    pub fn aliases(self) -> [String; 2] {
        [self.key(), Self { registry: None, ..self }.key()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_name_is_taken_apart() {
        for (image, registry, repository, version) in [
            ("proxy", None, "library/proxy", "latest"),
            ("proxy:1.2", None, "library/proxy", "1.2"),
            ("team/proxy", None, "team/proxy", "latest"),
            ("localhost/proxy:1", Some("localhost"), "proxy", "1"),
            ("store:5000/a/b", Some("store:5000"), "a/b", "latest"),
            ("store.test/a:1@sha256:ab", Some("store.test"), "a", "sha256:ab"),
        ] {
            let expected = Reference { registry, repository: repository.into(), version };
            assert_eq!(Reference::parse(image), expected);
        }
    }

    #[test]
    fn only_a_name_without_a_registry_matches_any() {
        let stored = Reference::parse("store.test/library/proxy:1").aliases();
        assert!(stored.contains(&Reference::parse("proxy:1").key()));
        assert!(!stored.contains(&Reference::parse("proxy:2").key()));
        assert!(!stored.contains(&Reference::parse("other.test/library/proxy:1").key()));
    }
}
