//! Hosts that lose each other, with no connection ever closing.

use crate::harness::*;
use crate::job::*;
use crate::namespace::Host;

/// A job whose server 0 shares a host with worker 0, while server 1 and worker 1 each have their
/// own. They are at 10.9.0.1, .2 and .3, on one bridge.
struct Spread {
    hosts: [Host; 3],
    servers: [Process; 2],
    workers: [Process; 2],
    job: Job,
}

fn spread(settings: &str) -> Spread {
    let hosts = [""; 3].map(Host::new);
    hosts[0].ip("link add eth0 type bridge");
    for (number, host) in hosts.iter().enumerate().skip(1) {
        hosts[0].ip(&format!(
            "link add port{number} type veth peer name eth0 netns {}",
            host.holder.id()
        ));
        hosts[0].ip(&format!("link set port{number} master eth0 up"));
    }
    (1..).zip(&hosts).for_each(|(number, host)| host.raise("eth0", &format!("10.9.0.{number}")));
    hosts.iter().for_each(|host| host.await_carrier("eth0"));
    let job = Job::new(&format!("{QUICK} ROWIRE_ROOT=10.9.0.1:9400 {settings}"));
    let servers = [0, 1].map(|id| hosts[id as usize].rowire("serve", &job.server_env(id)));
    let workers = [0, 1].map(|rank| hosts[2 * rank as usize].program(&job.worker_env(rank)));
    workers.iter().for_each(goes_on);
    Spread { hosts, servers, workers, job }
}

/// Has a host's packets for 10.9.0.`number` go to a station that does not exist.
fn lose(host: &Host, number: u8) {
    host.ip(&format!(
        "neighbour replace 10.9.0.{number} lladdr 02:00:00:00:00:99 dev eth0 nud permanent"
    ));
}

#[test]
#[ignore = "needs network namespaces"]
fn a_server_that_is_cut_off_is_named_and_exits_too() {
    let Spread { hosts, servers: [first, second], workers, job: _job } = spread("");
    hosts[0].ip("link set port1 down");
    all_fail(workers.into_iter().chain([first]), &["server 1 at 10.9.0.2:", "stopped or cut off"]);
    second.ends(1, &["server 0 at 10.9.0.1:9400", "stopped or cut off"]);
}

#[test]
#[ignore = "needs network namespaces"]
fn a_break_between_one_worker_and_one_server_is_named() {
    let Spread { hosts, servers, workers: [bystander, cut], job: _job } = spread("");
    lose(&hosts[2], 2);
    cut.ends(1, &["server 1 at 10.9.0.2:", "stopped or cut off", "lost server 1"]);
    all_fail(
        servers.into_iter().chain([bystander]),
        &["worker 1 at 10.9.0.3:", "server 1 at 10.9.0.2:"],
    );
}

#[test]
#[ignore = "needs network namespaces"]
fn an_async_job_goes_on_without_a_worker_that_is_cut_off() {
    let Spread { hosts, servers, workers: [survivor, cut], job } =
        spread("PROGRAM_KIND=dist_async");
    hosts[0].ip("link set port2 down");
    cut.ends(1, &["stopped or cut off"]);
    goes_on(&survivor);
    job.stop();
    succeed(servers.into_iter().chain([survivor]), 0);
}
