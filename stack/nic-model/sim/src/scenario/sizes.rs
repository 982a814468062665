use fastrand::Rng;
use offpath_manifest::CaseBlind;
use serde::Deserialize;

/// A distribution of sizes in bytes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "CaseBlind<Written>")]
pub struct Sizes {
    pub least: u32,
    pub most: u32,
    /// The median and sigma. Without them it is uniform.
    log_normal: Option<(f64, f64)>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "sizes are bytes: 64, [64, 128] or { median = 256, sigma = 1.0, range = [64, 4096] }"
)]
enum Written {
    Fixed(u32),
    Uniform([u32; 2]),
    LogNormal { median: f64, sigma: f64, range: [u32; 2] },
}

impl TryFrom<CaseBlind<Written>> for Sizes {
    type Error = &'static str;

    fn try_from(CaseBlind(written): CaseBlind<Written>) -> Result<Self, Self::Error> {
        let ([least, most], log_normal) = match written {
            Written::Fixed(size) => ([size; 2], None),
            Written::Uniform(range) => (range, None),
            Written::LogNormal { median, sigma, range } => {
                if !((1.0..1e9).contains(&median) && (0.0..=10.0).contains(&sigma)) {
                    return Err("the median must be at least 1, and sigma from 0 to 10");
                }
                (range, Some((median, sigma)))
            }
        };
        if least > most {
            return Err("a range goes from its smaller end to its larger");
        }
        Ok(Self { least, most, log_normal })
    }
}

impl Sizes {
    pub fn draw(&self, random: &mut Rng) -> u32 {
        let Some((median, sigma)) = self.log_normal else {
            return random.u32(self.least..=self.most);
        };
        // Box and Muller's transform.
        let radius = (-2.0 * (1.0 - random.f64()).ln()).sqrt();
        let normal = radius * (std::f64::consts::TAU * random.f64()).cos();
        ((median * (sigma * normal).exp()).round() as u32).clamp(self.least, self.most)
    }
}
