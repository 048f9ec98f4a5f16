use std::collections::HashMap;

use rustix::process::Pid;

use super::{variables::first_host, *};
use crate::{Builder, bootstrap::ancestors::Ancestor};

/// `variables` reads like the start of a shell command. Of two values for one name, the first holds.
fn pairs(variables: &str) -> HashMap<String, String> {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.rev().map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// `ancestors` are command lines with their variables, the parent first.
fn launch_below(ancestors: &[(&str, &str)], variables: &str) -> Result<Launch> {
    let ancestor = |&(line, variables): &(&str, &str)| {
        let arguments: Vec<_> = line.split(' ').map(String::from).collect();
        Ancestor { pid: Pid::INIT, name: arguments[0].clone(), arguments, variables: pairs(variables) }
    };
    let (ancestors, own): (Vec<_>, _) = (ancestors.iter().map(ancestor).collect(), pairs(variables));
    let config = Builder::default().resolve_with(own.clone())?;
    let environment = Environment { variables: &|name| own.get(name).cloned(), ancestors: &ancestors };
    detect(&config, environment).map(|(launch, _)| launch)
}

fn launch(variables: &str) -> Result<Launch> {
    launch_below(&[], variables)
}

/// The rank and size, or the name of the service that is to give them.
fn outcome(ancestors: &[(&str, &str)], variables: &str) -> String {
    match launch_below(ancestors, variables).unwrap() {
        Launch::Alone => "alone".into(),
        Launch::Direct(spec) => format!("{} of {}", spec.rank, spec.size),
        Launch::Through(Service::Pmi { .. }) => "PMI".into(),
        Launch::Through(Service::Pmix) => "PMIx".into(),
    }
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

const POD: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost";
const RUN: &str = "TAGWIRE_RANK=0 TAGWIRE_SIZE=2 TAGWIRE_ROOT=@run-1";
const OPEN_MPI: &str = "PMIX_RANK=2 PMIX_NAMESPACE=77 OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3";
const HYDRA: &str = "PMI_FD=6 PMI_RANK=2 PMI_SIZE=3";
const STEP: &str = "SLURM_JOB_ID=9 SLURM_STEP_ID=1 SLURM_PROCID=2 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=1";
const AGENT: &str = "RANK=2 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 MASTER_ADDR=localhost TORCHELASTIC_RUN_ID=x";

#[test]
fn launcher_whose_variables_the_parent_lacks_is_the_innermost() {
    let inner = [(OPEN_MPI, "PMIx"), (HYDRA, "PMI"), (AGENT, "2 of 3"), (RUN, "0 of 2")];
    for outer in [POD, RUN, OPEN_MPI, HYDRA, STEP, AGENT, "TAGWIRE_RANK=0 TAGWIRE_SIZE=1"] {
        for (inner, expected) in inner.into_iter().filter(|(inner, _)| *inner != outer) {
            let both = format!("{inner} {outer}");
            assert_eq!(outcome(&[("launcher", outer)], &both), expected, "{both}");
            assert_eq!(outcome(&[("sh job", &both), ("launcher", outer)], &both), expected, "{both}");
        }
    }
}

#[test]
fn variables_that_a_launchers_daemon_hands_on_do_not_count() {
    let earlier_step = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=1 PMI_JOBID=9.0 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.9.0";
    for outer in
        [POD, RUN, "RANK=0 WORLD_SIZE=2 MASTER_ADDR=pod", "RANK=0 WORLD_SIZE=8 MASTER_ADDR=a TORCHELASTIC_RUN_ID=x"]
    {
        for (daemon, inner, expected) in [
            ("slurmstepd", STEP, "2 of 3"),
            ("", STEP, "2 of 3"),
            ("orted", OPEN_MPI, "PMIx"),
            ("hydra_pmi_proxy", HYDRA, "PMI"),
        ] {
            assert_eq!(outcome(&[(daemon, "")], &format!("{outer} {inner}")), expected, "{outer}, then {daemon}");
        }
    }
    for outer in [OPEN_MPI, HYDRA, earlier_step] {
        assert_eq!(outcome(&[("slurmstepd", "")], &format!("{outer} {STEP}")), "2 of 3", "{outer}");
    }
}

#[test]
fn rank_that_a_wrapper_or_the_user_gives_on_purpose_holds() {
    let by_hand = "TAGWIRE_RANK=5 TAGWIRE_SIZE=8 TAGWIRE_ROOT=head:7";
    for wrapper in [by_hand, TORCHRUN] {
        assert_eq!(outcome(&[("slurmstepd", "")], &format!("{STEP} {wrapper}")), "5 of 8");
        assert_eq!(outcome(&[("sh job", HYDRA), ("hydra_pmi_proxy", "")], &format!("{HYDRA} {wrapper}")), "5 of 8");
    }
    let placed = format!("{by_hand} PMI_FD=6 PMI_RANK=0 PMI_SIZE=1");
    assert_eq!(outcome(&[("hydra_pmi_proxy", by_hand)], &placed), "5 of 8");
    // A script sets these for the sake of another library.
    assert_eq!(outcome(&[("sh job", RUN)], &format!("{RUN} {POD}")), "0 of 2");
    assert_eq!(outcome(&[("sh job", OPEN_MPI)], &format!("{OPEN_MPI} RANK=2 WORLD_SIZE=3 SLURM_PROCID=2")), "PMIx");
}

#[test]
fn program_that_is_typed_into_a_slurm_shell_is_alone() {
    let task = format!("SLURM_PROCID=0 SLURM_PTY_PORT=1 {STEP}");
    for task in [task.clone(), format!("{task} PMI_FD=9 PMI_RANK=0 PMI_SIZE=3 PMI_JOBID=9.1")] {
        assert_eq!(outcome(&[("bash -l", &task), ("slurmstepd", "")], &task), "alone");
        assert_ne!(outcome(&[("bash job.sh", &task), ("slurmstepd", "")], &task), "alone");
    }
    assert_eq!(outcome(&[], &format!("SLURM_STEP_ID=4294967290 {task}")), "alone");
}

#[test]
fn pods_of_a_leader_worker_set_find_their_leader() {
    let pod = "LWS_LEADER_ADDRESS=model-0.model LWS_GROUP_SIZE=4 LWS_WORKER_INDEX=3";
    let JobSpec { rank, size, root, .. } = spec(&format!("{pod} TAGWIRE_PORTS=7001-7002"));
    assert_eq!((rank, size, root), (3, 4, RootAddress::Host(("model-0.model".into(), vec![7002, 7001]))));
    assert_eq!(outcome(&[], &format!("{pod} TAGWIRE_SIZE=1")), "alone");
    assert_eq!(outcome(&[], &format!("{pod} {TORCHRUN}")), "5 of 8");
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
        ("LWS_LEADER_ADDRESS=a LWS_GROUP_SIZE=2", "LeaderWorkerSet", "LWS_WORKER_INDEX"),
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
