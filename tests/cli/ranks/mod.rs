//! Training on several ranks of this host. The tests that need MPI run under Debian's Open MPI and MPICH in turn:
//! `cargo test --test cli -- --ignored mpi_`.

mod command;
mod library;

use std::process::Command;

const LAUNCHERS: [&str; 2] = ["mpirun.openmpi", "mpirun.mpich"];

/// Starts each of `programs` as a rank. Each is a list of words, which may begin with settings of the environment.
fn launch(launcher: &str, programs: &[Vec<String>]) -> Command {
    let mut command = Command::new(launcher);
    // Open MPI refuses root, as which containers run, and more ranks than cores. Tests run side by side, so none binds.
    command.envs([
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_pml", "ob1"),
        ("OMPI_MCA_btl", "self,vader"),
        ("UCX_TLS", "self,sm"),
    ]);
    // A hang then fails its test.
    command.env("TARE_TIMEOUT", "120");
    for (rank, program) in programs.iter().enumerate() {
        command.args((rank > 0).then_some(":")).args(["-n", "1", "env"]).args(program);
    }
    command
}

/// `ours` must be `theirs` within rounding.
#[track_caller]
fn assert_close(ours: &[f32], theirs: &[f32], what: &str) {
    assert_eq!(ours.len(), theirs.len(), "{what}");
    for (place, (our, their)) in ours.iter().zip(theirs).enumerate() {
        assert!((our - their).abs() <= 2e-5 * (1.0 + their.abs()), "{what}, at {place}: {our} is not {their}");
    }
}
