//! Guests, and pools of servers that have nobody else.

use ErrorKind::{Closed, Invalid, UnknownKey};

use crate::harness::*;

contract!(
    fn guests_come_and_go_and_pull_and_write(job: Job) {
        let cluster = job.sync(2).start();
        let workers = [cluster.worker(0), cluster.worker(1)];
        let tables = side_by_side(&workers, |store| store.init("w", sums(&[300_000])).unwrap());
        for visit in 0..4 {
            let guest = cluster.guest(visit);
            assert_eq!((guest.rank(), guest.kind(), guest.num_workers()), (None, None, 2));
            let table = guest.table("w").unwrap();
            table.assert_holds(&table.ramp(visit));
            table.write(&table.ramp(visit + 1)).unwrap();
            tables.iter().for_each(|table| table.assert_holds(&table.ramp(visit + 1)));
            if visit % 2 == 0 { guest.close().unwrap() } else { guest.abort("it crashed") }
        }
        side_by_side(&workers, |store| store.barrier().and_then(|()| store.close()).unwrap());
        cluster.finish();
    }

    fn a_guest_is_outside_rounds_and_barriers(job: Job) {
        let cluster = job.start();
        let guest = cluster.guest(0);
        cluster.run(|store, _| {
            let table = store.init("w", sums(&[1]))?;
            fails(guest.table("w")?.push(&[1.0f32]), Invalid, &["\"w\"", "sync"]);
            fails(guest.set_optimizer(Sgd::new(0.1)), Invalid, &["sync"]);
            fails(guest.barrier(), Invalid, &["guest"]);
            fails(guest.init("x", zeros(&[1])), Invalid, &["no workers"]);
            fails(guest.delete("w"), Invalid, &["no workers"]);
            fails(guest.shutdown(), Invalid, &["pool"]);
            assert_eq!(table.values()?, [0.0]);
            Ok(())
        });
    }

    fn a_guest_pushes_to_an_async_job(job: Job) {
        let cluster = job.asynchronous(2).start();
        let guests = [cluster.guest(0), cluster.guest(1)];
        cluster.run(|store, rank| {
            let (table, guest) = (store.init("w", sums(&[1]))?, &guests[rank as usize]);
            guest.table("w")?.push(&[1.0f32])?;
            guest.close()?;
            store.barrier()?;
            assert_eq!(table.values()?, [2.0]);
            Ok(())
        });
    }

    fn a_guest_learns_of_new_and_deleted_tables_and_of_the_end(job: Job) {
        let cluster = job.start();
        let guest = cluster.guest(0);
        let kept = cluster.run(|store, _| {
            fails(guest.table("w"), UnknownKey, &["\"w\""]);
            store.init("w", Init::value(&[1.0f32]))?;
            let old = guest.table("w")?;
            store.delete("w")?;
            store.init("w", Init::value(&[2.0f32]))?;
            assert_eq!(guest.keys()?, ["w".into()]);
            fails(old.values(), UnknownKey, &["deleted"]);
            assert_eq!(guest.table("w")?.values()?, [2.0]);
            guest.table("w")
        });
        fails(kept[0].values(), Closed, &["ended"]);
        guest.close().unwrap();
    }

    fn a_guest_never_gets_a_table_that_was_replaced_before_it_asked(job: Job) {
        let cluster = job.sync(0).start();
        let (maker, reader) = (cluster.guest(0), cluster.guest(1));
        for version in 0..100u8 {
            maker.init("w", Init::value(&[f32::from(version)])).unwrap();
            assert_eq!(reader.table("w").unwrap().values(), Ok(vec![version.into()]));
            maker.delete("w").unwrap();
        }
        maker.shutdown().unwrap();
    }

    fn an_invitation_leads_to_its_own_job_only(job: Job) {
        let (cluster, other) = (job.start(), job.start());
        let (config, root) = (cluster.config(0), cluster.root.clone());
        let invitation = other.guest(0).invitation().unwrap().to_owned();
        let invited = config.invitation(&invitation).unwrap();
        fails(connect(&invited.clone().root(root)), Closed, &["ended"]);
        other.run(|store, _| {
            store.init("w", Init::value(&[1.0f32]))?;
            assert_eq!(connect(&invited)?.table("w")?.values()?, [1.0]);
            Ok(())
        });
        cluster.run(|_, _| Ok(()));
    }

    fn a_pool_outlives_its_guests_until_one_shuts_it_down(job: Job) {
        let cluster = job.sync(0).start();
        side_by_side(0..4, |turn| {
            let guest = cluster.guest(turn);
            let init = Init::value(&[10.0f32]).update(Update::ADD).exist_ok(true);
            guest.init("w", init).unwrap().push(&[1.0f32]).unwrap();
            guest.close().unwrap();
        });
        fails(create(Kind::DistAsync, &cluster.config(0)), ErrorKind::Config, &["guest"]);
        let (last, bystander) = (cluster.guest(0), cluster.guest(1));
        assert_eq!(last.table("w").unwrap().values(), Ok(vec![14.0]));
        last.shutdown().unwrap();
        cluster.finish();
        fails(bystander.keys(), Closed, &["ended"]);
    }
);
