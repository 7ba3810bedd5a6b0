//! From an environment to a plan, with no process, socket or file.

use std::io;

use crate::config::{Access, AddressExchange, Advertise, Config, Rendezvous, Root, StartupPlan};
use crate::error::{Result, Role};

const DMLC: &str =
    "DMLC_PS_ROOT_URI=head DMLC_PS_ROOT_PORT=9091 DMLC_NUM_WORKER=3 DMLC_NUM_SERVER=2";
const TORCHRUN: &str = "RANK=1 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=29500 \
                        TORCHELASTIC_RUN_ID=run TORCHELASTIC_RESTART_COUNT=0";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=5 OMPI_COMM_WORLD_LOCAL_SIZE=5 \
                        PMIX_NAMESPACE=77 PMIX_SERVER_TMPDIR=pid.9";
const MPICH: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALNRANKS=6";
const SRUN: &str = "SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=7 SLURM_JOB_ID=10 SLURM_STEP_ID=2 \
                    SLURM_STEP_NODELIST=n[001,007-015],m2";

/// Of two values for one variable, the later wins.
fn config(env: &[&str]) -> Result<Config> {
    let words = env.iter().flat_map(|part| part.split_whitespace());
    Config::from_vars(&words.filter_map(|word| word.split_once('=')).collect())
}

fn plan(config: &Config) -> Result<StartupPlan> {
    StartupPlan::new(config, config.assigned_role().or(Some(Role::Worker)))
}

/// The plan in words, or else the error.
fn describe(config: Result<Config>) -> String {
    let words = config.and_then(|config| {
        let StartupPlan { root, rank, workers, servers, coordinates, embeds, .. } = plan(&config)?;
        let [rank, workers, servers] =
            [rank, workers, servers].map(|n| n.map_or("?".into(), |n| n.to_string()));
        let root = match root {
            Root::AddressExchange(AddressExchange::Private { launch, .. }) => format!("{launch:?}"),
            root => root.to_string(),
        };
        let role = config.assigned_role().unwrap_or(Role::Worker);
        let embeds = if embeds { " embedded" } else { "" };
        let verb = if coordinates { "leads" } else { "joins" };
        Ok(format!("{role} {rank} {verb} {workers}+{servers}{embeds} at {root}"))
    });
    words.unwrap_or_else(|error| error.to_string())
}

#[track_caller]
fn check(env: &[&str], start: &str) {
    let words = describe(config(env));
    assert!(words.starts_with(start), "{env:?} gave: {words}");
}

#[test]
fn with_nothing_a_worker_is_a_job_of_its_own() {
    for env in ["", "ROWIRE_ROOT= DMLC_ROLE=", "RANK=3", "RANK=0 WORLD_SIZE=1"] {
        check(&[env], "worker 0 leads 1+1 embedded at 127.0.0.1:0");
        assert!(!config(&[env]).unwrap().has_job());
    }
    check(&["ROWIRE_WORKERS=2"], "a job of several processes needs root (ROWIRE_ROOT)");
}

#[test]
fn our_variables_place_every_role() {
    let job = "ROWIRE_ROOT=[::1]:9400 ROWIRE_WORKERS=2 ROWIRE_SERVERS=3";
    let server = "ROWIRE_ROLE=server ROWIRE_SERVER_ID=0";
    check(&[job], "worker ? joins 2+3 at [::1]:9400");
    check(&[job, "ROWIRE_RANK=0 ROWIRE_SERVERS=0"], "worker 0 leads 2+2 embedded");
    check(&[job, "ROWIRE_RANK=2"], "there is no worker 2 in a job of 2");
    check(&[job, server], "server 0 leads 2+3");
    check(&[job, server, "ROWIRE_SCHEDULER=1"], "server 0 joins 2+3");
    check(&[job, "ROWIRE_ROLE=scheduler ROWIRE_ROOT=./job"], "scheduler ? leads 2+3 at ./job");
}

#[test]
fn dmlc_numbers_workers_and_then_servers() {
    check(&[DMLC, "DMLC_ROLE=scheduler"], "scheduler ? leads 3+2 at head:9091");
    check(&[DMLC, "DMLC_ROLE=worker DMLC_TASK_ID=2"], "worker 2 joins 3+2 at head:9091");
    check(&[DMLC, "DMLC_ROLE=server DMLC_TASK_ID=3"], "server 0 joins 3+2 at head:9091");
    check(&[DMLC, "DMLC_ROLE=server DMLC_TASK_ID=1"], "server ? joins");
    check(&[DMLC, "DMLC_ROLE=server"], "server ? joins");
    check(&[DMLC, "DMLC_ROLE=worker"], "worker ? joins");
    check(&[DMLC, "DMLC_ROLE=worker DMLC_NUM_SERVER=0"], "worker ? joins 3+3 embedded");
    for (role, serves) in [("worker", false), ("server", true), ("scheduler", true)] {
        assert_eq!(config(&[DMLC, &format!("DMLC_ROLE={role}")]).unwrap().serves(), serves);
    }
}

#[test]
fn interface_wins_over_dmlc_node_host_and_that_over_dmlc_interface() {
    let advertise =
        |env| plan(&config(&[DMLC, "DMLC_ROLE=server DMLC_INTERFACE=ib0", env]).unwrap());
    for (env, expected) in [
        ("", Advertise::interfaces("ib0")),
        ("DMLC_NODE_HOST=b", Advertise::NodeHost("b".into())),
        (
            "DMLC_NODE_HOST=b ROWIRE_INTERFACE=x,y",
            Advertise::Interfaces(vec!["x".into(), "y".into()]),
        ),
    ] {
        assert_eq!(advertise(env).unwrap().advertise, expected);
    }
}

#[test]
fn tasks_on_one_host_need_no_setting() {
    check(&[TORCHRUN], "worker 1 joins 4+4 embedded at Named(\"rowire/29500/run/0\")");
    check(&[TORCHRUN, "RANK=0"], "worker 0 leads 4+4 embedded at Named(\"rowire/29500/run/0\")");
    check(
        &[TORCHRUN, "TORCHELASTIC_RESTART_COUNT=1"],
        "worker 1 joins 4+4 embedded at Named(\"rowire/29500/run/1\")",
    );
    check(&["RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost"], "worker 1 joins 2+2 embedded at Named");
    check(&[OPEN_MPI], "worker 2 joins 5+5 embedded at Named(\"77/pid.9\")");
    check(&[MPICH], "worker 3 joins 6+6 embedded at Proxy");
    check(
        &[SRUN, "SLURM_STEP_NODELIST=n[7]"],
        "worker 4 joins 7+7 embedded at Named(\"slurm/10.2\")",
    );
}

#[test]
fn tasks_that_cannot_find_each_other_ask_for_root() {
    let needs = "a job that may span several hosts needs root (ROWIRE_ROOT)";
    check(&[TORCHRUN, "LOCAL_WORLD_SIZE=2"], &format!("under torchrun, {needs}"));
    check(&[OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=1"], &format!("under mpirun, {needs}"));
    check(&[MPICH, "MPI_LOCALNRANKS=3"], &format!("under mpiexec, {needs}"));
    check(
        &[TORCHRUN, "ROWIRE_SERVERS=2"],
        "under torchrun, a job with separate servers needs root",
    );
}

struct Unused;

impl Rendezvous for Unused {
    fn set(&self, _: &str, _: &str) -> io::Result<()> {
        unreachable!()
    }
    fn get(&self, _: &str) -> io::Result<Option<String>> {
        unreachable!()
    }
}

#[test]
fn only_torchrun_that_may_span_hosts_uses_the_store() {
    let with_store = |env: &[&str]| describe(config(env).map(|config| config.rendezvous(Unused)));
    for env in [
        "LOCAL_WORLD_SIZE=2",
        "LOCAL_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=3",
        "LOCAL_WORLD_SIZE= MASTER_ADDR=localhost",
    ] {
        assert!(with_store(&[TORCHRUN, env]).ends_with("at rowire/29500/run in PyTorch's store"));
    }
    assert!(with_store(&[TORCHRUN]).contains("Named"));
    assert!(with_store(&[MPICH, "MPI_LOCALNRANKS=3"]).starts_with("under mpiexec"));
}

#[test]
fn a_process_group_numbers_the_workers_whatever_started_it() {
    let in_group = "worker 3 joins 4+4 embedded at rowire/group in PyTorch's store";
    for (env, expected) in [
        (&[][..], in_group),
        (&[SRUN], in_group),
        (&["RANK=3 WORLD_SIZE=4"], in_group),
        (&["PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2"], in_group),
        (&[TORCHRUN], "worker 3 joins 4+4 embedded at Named(\"rowire/29500/run/0\")"),
        (&["ROWIRE_ROOT=a:1 ROWIRE_SERVERS=2"], "worker 3 joins 4+2 at a:1"),
        (&["ROWIRE_WORKERS=1"], "worker 0 leads 1+1 embedded at 127.0.0.1:0"),
        (&[DMLC, "DMLC_ROLE=worker"], "worker ? joins 3+2 at head:9091"),
    ] {
        let config = config(env).map(|config| config.process_group(3, 4, None, Unused));
        assert_eq!(describe(config), expected, "{env:?}");
    }
}

#[test]
fn a_slurm_step_has_its_root_on_its_first_host() {
    for (list, host) in [
        ("n[001,007-015],m2", "n001"),
        ("m2,n[001,007-015]", "m2"),
        ("gpu-[09-10]", "gpu-09"),
        ("rack[3]-n[4-5].ib", "rack3-n4.ib"),
        ("n[7],n8", "n7"),
    ] {
        let list = format!("SLURM_STEP_NODELIST={list}");
        check(&[SRUN, &list], &format!("worker 4 joins 7+7 embedded at {host}:21012"));
    }
    check(&[SRUN, "SLURM_STEP_ID=3"], "worker 4 joins 7+7 embedded at n001:21013");
    check(&[SRUN, "PMI_RANK=4 PMI_SIZE=7"], "worker 4 joins 7+7 embedded at n001:21012");
}

#[test]
fn a_slurm_batch_script_is_no_task() {
    let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=10 SLURM_NODELIST=n[1-2]";
    check(&[batch], "worker 0 leads 1+1 embedded at 127.0.0.1:0");
}

#[test]
fn of_nested_launchers_only_the_first_counts() {
    let ours = "ROWIRE_ROOT=a:1 ROWIRE_WORKERS=2 ROWIRE_RANK=0";
    let nest = [ours, "DMLC_ROLE=server", DMLC, TORCHRUN, OPEN_MPI, MPICH, SRUN];
    check(&nest, "worker 0 leads 2+2 embedded at a:1");
    check(&nest[1..], "server ? joins 3+2 at head:9091");
    check(&nest[2..], "worker 1 joins 4+4");
    check(&nest[4..], "worker 2 joins 5+5");
    check(&nest[5..], "worker 3 joins 6+6");
    check(&nest[6..], "worker 4 joins 7+7");
}

#[test]
fn settings_win_over_a_launcher() {
    check(&[OPEN_MPI, "ROWIRE_ROOT=/nfs/job"], "worker 2 joins 5+5 embedded at /nfs/job");
    check(&[TORCHRUN, "ROWIRE_ROOT=a:1 ROWIRE_SERVERS=2"], "worker 1 joins 4+2 at a:1");
    let set = config(&[DMLC, "DMLC_ROLE=server DMLC_TASK_ID=3"])
        .map(|config| config.role(Role::Worker).rank(1).workers(9).root("a:1"));
    assert_eq!(describe(set), "worker 1 joins 9+2 at a:1");
}

#[test]
fn tasks_are_numbered_only_if_they_are_all_the_workers_or_all_the_servers() {
    let job = "ROWIRE_ROOT=a:1 ROWIRE_WORKERS=2 ROWIRE_SERVERS=7";
    check(&[SRUN, job], "worker ? joins 2+7");
    check(&[SRUN, job, "ROWIRE_ROLE=server"], "server 4 joins 2+7");
    check(&[SRUN, job, "ROWIRE_ROLE=server ROWIRE_SERVERS=8"], "server ? joins 2+8");
}

#[test]
fn a_bad_value_names_its_variable() {
    let ours = "TRANSPORT=udp ROOT=head ROOT=head:http ROOT=::1:80 ROOT=tcp://head:1 ROOT=head:1/ ROLE=boss \
                RANK=-1 SERVER_ID=x WORKERS=1e3 WORKERS=99999 SERVERS=1.5 SCHEDULER=maybe THREADS=0 \
                DETERMINISTIC=2 PEER_TIMEOUT=0 START_TIMEOUT=nan TIMEOUT=5m";
    let dmlc = "ROLE=boss NUM_WORKER=0 NUM_SERVER=two PS_ROOT_URI=head:1 PS_ROOT_PORT=70000 \
                TASK_ID=3 NODE_HOST=1.2.3";
    for (launcher, prefix, values) in [
        (&[][..], "ROWIRE_", ours),
        (&[DMLC, "DMLC_ROLE=worker"], "DMLC_", dmlc),
        (&[TORCHRUN], "", "RANK=4 WORLD_SIZE=0"),
        (&[SRUN], "SLURM_", "PROCID=x STEP_NODELIST=n[1-2 STEP_NODELIST=n[]"),
    ] {
        for (name, value) in values.split_whitespace().filter_map(|word| word.split_once('=')) {
            let error =
                describe(config(&[launcher, &[&format!("{prefix}{name}={value}")]].concat()));
            let named = error.starts_with(&format!("{prefix}{name}: "));
            assert!(named && error.contains(value), "{name}={value} gave: {error}");
        }
    }
    check(
        &[DMLC, "DMLC_ROLE=worker DMLC_PS_ROOT_PORT="],
        "DMLC_ROLE is set, so DMLC_PS_ROOT_PORT must",
    );
    check(&["ROWIRE_ROOT=a:1 ROWIRE_IP_CONFIG=b"], "ROWIRE_ROOT and ROWIRE_IP_CONFIG both");
}

#[test]
fn a_token_is_never_shown() {
    let config = config(&["ROWIRE_TOKEN=hunter2"]).unwrap();
    assert!(
        matches!(config.access, Access::Token(_)) && !format!("{config:?}").contains("hunter2")
    );
    assert!(config.token(" ").check().unwrap_err().to_string().contains("token is blank"));
}

#[test]
fn a_number_or_a_switch_is_no_token_and_only_none_opens_a_job() {
    for value in ["1", "0", "4711", "-2.5", "True", "false", "off", "None", "null"] {
        let error = describe(config(&[&format!("ROWIRE_TOKEN={value}")]));
        assert!(error.starts_with("ROWIRE_TOKEN: token is") && !error.contains(value), "{error}");
        assert!(Config::default().token(value).check().is_err());
    }
    let access = |value: &str| config(&[&format!("ROWIRE_TOKEN={value}")]).unwrap().access;
    assert!(matches!(access("none"), Access::Open));
    assert!(matches!(access(""), Access::User { .. }));
    assert!(matches!(access(&"7".repeat(32)), Access::Token(_)));
}
