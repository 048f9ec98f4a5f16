use super::*;
use crate::Builder;

/// `variables` reads like the start of a shell command.
fn launch(variables: &str) -> Result<Launch> {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let pairs: Vec<_> = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
    let config = Builder::default().resolve_with(pairs.clone())?;
    detect(&config, &|wanted| pairs.iter().find(|(name, _)| name == wanted).map(|(_, value)| value.clone()))
}

fn spec(variables: &str) -> JobSpec {
    match launch(variables) {
        Ok(Launch::Direct(spec)) => spec,
        other => panic!("{variables} gave {other:?}"),
    }
}

const SLURM: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[07-08]";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500";

#[test]
fn process_that_runs_once_is_alone() {
    let batch_script = "SLURM_PROCID=0 SLURM_NTASKS=4";
    for variables in
        ["", batch_script, "WORLD_SIZE=4", "TAGWIRE_RANK=0 TAGWIRE_SIZE=1", "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1"]
    {
        assert!(matches!(launch(variables), Ok(Launch::Alone)), "{variables}");
    }
}

#[test]
fn innermost_launcher_wins() {
    let pmix = format!("{SLURM} PMIX_RANK=3");
    assert!(matches!(launch(&pmix), Ok(Launch::Through(Service::Pmix))));
    let pmi = format!("{pmix} PMI_FD=9 PMI_RANK=2 PMI_SIZE=4");
    assert!(matches!(launch(&pmi), Ok(Launch::Through(Service::Pmi { fd: 9, rank: 2, size: 4 }))));
    let in_a_shell = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1 PMIX_RANK=2 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4";
    assert!(matches!(launch(in_a_shell), Ok(Launch::Through(Service::Pmix))));
    let torchrun = format!("{pmi} {TORCHRUN}");
    assert_eq!(spec(&torchrun).rank, 5);
    let ours = spec(&format!("{torchrun} TAGWIRE_RANK=6 TAGWIRE_SIZE=7 TAGWIRE_ROOT=@Here"));
    assert_eq!((ours.rank, ours.size, ours.root), (6, 7, RootAddress::Local("here".into())));
}

#[test]
fn root_setting_replaces_any_launchers_way_to_meet() {
    let kubernetes = "JOB_COMPLETION_INDEX=1 TAGWIRE_SIZE=2";
    for variables in [SLURM, kubernetes, "PMIX_RANK=1 OMPI_COMM_WORLD_SIZE=2", "PMI_RANK=1 PMI_SIZE=2"] {
        let spec = spec(&format!("{variables} TAGWIRE_ROOT=[fd00::1]:7"));
        assert_eq!((spec.rank, spec.size, &*spec.root.to_string()), (1, 2, "[fd00::1]:7"));
    }
}

#[test]
fn each_job_gets_its_own_root_and_never_torchruns_port() {
    let root = |more| spec(&format!("{more} {TORCHRUN}")).root;
    assert!(matches!(root(""), RootAddress::Host((host, ports)) if host == "head" && !ports.contains(&29500)));
    assert!(matches!(root("LOCAL_WORLD_SIZE=8"), RootAddress::Local(_)));
    assert_ne!(root("LOCAL_WORLD_SIZE=8"), root("LOCAL_WORLD_SIZE=8 MASTER_PORT=29501"));
    let step = |id| spec(&format!("{SLURM} TAGWIRE_SECRET=s SLURM_STEP_ID={id}")).root;
    assert!(matches!(step(0), RootAddress::Host((host, _)) if host == "n07"));
    assert_ne!(step(0), step(1));
}

#[test]
fn one_of_several_that_cannot_join_says_what_it_found_and_what_to_set() {
    for (variables, found, remedy) in [
        ("JOB_COMPLETION_INDEX=0", "JOB_COMPLETION_INDEX=0", "TAGWIRE_SIZE"),
        ("JOB_COMPLETION_INDEX=0 TAGWIRE_SIZE=2", "Kubernetes", "TAGWIRE_ROOT"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR", "TAGWIRE_ROOT"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "Open MPI", "TAGWIRE_ROOT"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_RANK=0", "TAGWIRE_ROOT"),
        ("PMI_PORT=h:1 PMI_ID=0", "PMI_ID=0", "TAGWIRE_SIZE"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID=1", "TAGWIRE_ROOT"),
        (SLURM, "Slurm", "export TAGWIRE_SECRET="),
        ("RANK=x WORLD_SIZE=2", "RANK is \"x\"", "whole number"),
        ("PMI_RANK=0 PMI_SIZE=2 TAGWIRE_SIZE=3", "2 ranks", "TAGWIRE_SIZE is 3"),
        ("TAGWIRE_RANK=0", "TAGWIRE_RANK=0", "TAGWIRE_SIZE"),
        ("TAGWIRE_RANK=2 TAGWIRE_SIZE=2", "TAGWIRE_RANK=2", "ranks 0 to 1"),
        ("TAGWIRE_SIZE=2", "TAGWIRE_SIZE is 2", "TAGWIRE_RANK"),
        ("TAGWIRE_ROOT=h:1", "TAGWIRE_ROOT", "TAGWIRE_RANK"),
        ("TAGWIRE_RANK=0 TAGWIRE_SIZE=2 TAGWIRE_ROOT=tcp://h:1", "TAGWIRE_ROOT", "host:port"),
    ] {
        let error = launch(variables).expect_err(variables);
        let text = error.to_string();
        assert!(error.kind() == ErrorKind::Config && text.contains(found) && text.contains(remedy), "{error:?}");
    }
}

#[test]
fn first_host_is_read_from_any_slurm_list() {
    for (list, host) in
        [("a", "a"), ("a-1,b", "a-1"), ("gpu-[007-009,12],x", "gpu-007"), ("r[2,4]n[1-3].ib", "r2n1.ib")]
    {
        assert_eq!(first_host(list), host);
    }
}
