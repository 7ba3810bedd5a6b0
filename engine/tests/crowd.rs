//! Hundreds of members at once, as threads on loopback, under the usual soft limit on open files.

use std::sync::{Barrier, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rowire::{Config, DType, Init, Kind, Partition, Server, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const WORKERS: u32 = 256;

/// The limit belongs to the process, so the tests take turns.
fn under_usual_limit() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), ..limit }).unwrap();
    turn
}

fn on_tcp() -> Config {
    Config::default().transport(Transport::Tcp).timeout(Duration::from_secs(60))
}

#[test]
fn a_pool_raises_its_limit_on_files_as_guests_come() {
    let _turn = under_usual_limit();
    let pool = on_tcp().root("127.0.0.1:0").workers(0).servers(1).server_id(0).threads(1);
    let server = Server::bind(&pool).unwrap();
    let job = on_tcp().root(server.address().to_string());
    let serving = thread::spawn(|| server.run());
    // Each has four connections, both of whose ends are in this process.
    let guests = Vec::from_iter((0..200).map(|_| rowire::connect(&job).unwrap()));
    guests[0].init(0, Init::value(&[7u8])).unwrap();
    for guest in &guests {
        let mut value = [0u8];
        guest.table(0).unwrap().pull(&mut value).unwrap();
        assert_eq!(value, [7]);
    }
    guests[0].shutdown().unwrap();
    serving.join().unwrap().unwrap();
}

#[test]
fn a_server_that_is_not_told_the_size_of_its_job_has_room_for_256_workers() {
    let _turn = under_usual_limit();
    let first = on_tcp().root("127.0.0.1:0").workers(WORKERS).servers(2).server_id(0);
    let first = Server::bind(&first.threads(1)).unwrap();
    let job = on_tcp().root(first.address().to_string()).servers(2);
    let second = Server::bind(&job.clone().server_id(1).threads(4)).unwrap();
    let start = Barrier::new(WORKERS as usize);
    let work = |rank| {
        start.wait();
        let store = rowire::create(Kind::DistSync, &job.clone().rank(rank))?;
        let init = Init::zeros(&[5], DType::F32).partition(Partition::Range);
        let mut sums = [0.0f32; 5];
        store.init(0, init)?.pushpull(&[1.0f32; 5], &mut sums)?;
        assert_eq!(sums, [WORKERS as f32; 5]);
        store.close()
    };
    thread::scope(|scope| {
        let servers = [first, second].map(|server| scope.spawn(|| server.run()));
        let workers = Vec::from_iter((0..WORKERS).map(|rank| scope.spawn(move || work(rank))));
        workers.into_iter().chain(servers).for_each(|member| member.join().unwrap().unwrap());
    });
}
