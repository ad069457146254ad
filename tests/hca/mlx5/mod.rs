//! What only mlx5 cards do.

mod bring_up;
mod messages;
mod pages;

use ironband_tests::cards::Kind;

/// Runs `test` with each of these kinds as the current one.
fn on(kinds: &[&str], test: impl Fn()) {
    for name in kinds {
        Kind::named(name).choose();
        test();
    }
}

const PHYSICAL: &[&str] = &["mlx5_a", "mlx5_b"];
const VIRTUAL: &[&str] = &["mlx5_vf_a", "mlx5_vf_b"];
