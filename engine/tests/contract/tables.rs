//! Making, finding, placing and deleting tables.

use crate::harness::*;

/// Serves, bringing the rows `ids` of `"feat"`, where row `id` is `[id, -id]`.
fn bring(server: Server, ids: &[i32]) -> Result<()> {
    let values: Vec<f32> = ids.iter().flat_map(|&id| [id as f32, -id as f32]).collect();
    server.run_with(&[Shard::new("feat", &values, ids).update(Update::ADD)])
}

contract!(
    #[also(local)]
    fn a_store_knows_its_job_and_its_keys(job: Job) {
        job.sync(2).run(|store, rank| {
            let size = if job.net == Net::Local { 1 } else { 2 };
            assert_eq!(
                (store.rank(), store.num_workers(), store.num_servers()),
                (Some(rank), size, size)
            );
            store.init("3", Init::zeros(&[4, 2, 5], DType::I16))?;
            store.init(3, zeros(&[1]))?;
            store.init(-1, zeros(&[1]))?;
            assert_eq!(store.keys()?, [Key::from(-1), 3.into(), "3".into()]);
            let table = store.table("3")?;
            assert_eq!(
                (table.shape(), table.dtype(), table.len()),
                (&[4, 2, 5][..], DType::I16, 4)
            );
            Ok(())
        });
    }

    fn links_describe_each_server(job: Job) {
        let cluster = job.sync(2).servers(3).start();
        let root = cluster.root.clone();
        cluster.run(|store, _| {
            let links = store.links()?;
            assert!(links.iter().map(|link| link.server).eq(0..3) && links[0].address == root);
            assert!(links.iter().all(|link| !link.why.is_empty()));
            assert!(
                links.iter().all(|link| link.nic.is_some() == (link.transport == Transport::Verbs))
            );
            Ok(())
        });
    }

    #[also(local)]
    fn rank_0_gives_the_initial_value(job: Job) {
        job.sync(3).run(|store, rank| {
            for (key, len) in [(0, 3), (1, 1_000_000)] {
                let value = vec![rank as f32 + 1.0; len];
                let table = store.init(key, Init::value(&value).update(Sgd::new(1.0)))?;
                table.assert_holds(&vec![1.0; len]);
            }
            Ok(())
        });
    }

    #[also(local)]
    fn a_key_is_made_once_unless_exist_ok(job: Job) {
        job.sync(2).run(|store, _| {
            store.init("w", Init::value(&[1.0f32]).exist_ok(true))?;
            fails(store.init("w", zeros(&[1])), ErrorKind::KeyExists, &["\"w\""]);
            fails(store.init("w", zeros(&[2]).exist_ok(true)), ErrorKind::KeyExists, &["(1,)"]);
            assert_eq!(store.init("w", Init::value(&[2.0f32]).exist_ok(true))?.values()?, [1.0]);
            Ok(())
        });
    }

    #[also(local)]
    fn a_deleted_table_is_gone_and_its_key_is_free(job: Job) {
        job.sync(2).run(|store, _| {
            let old = store.init("w", sums(&[300_000]))?;
            let earlier = old.pushpull_async(old.ramp(1))?;
            store.delete("w")?;
            old.assert_same(&earlier.wait()?, &old.ramp(store.num_workers()));
            fails(store.table("w"), ErrorKind::UnknownKey, &["\"w\""]);
            let new = store.init("w", sums(&[1]))?;
            fails(old.values().map(drop), ErrorKind::UnknownKey, &["\"w\"", "deleted"]);
            new.push(&[1.0f32])?;
            assert_eq!(new.values()?, [store.num_workers() as f32]);
            Ok(())
        });
    }

    #[also(local)]
    fn a_scalar_is_a_table(job: Job) {
        job.sync(2).run(|store, _| {
            let table =
                store.init("step", Init::value(&[5.0f32]).shape(&[]).update(Update::ADD))?;
            table.push(&[1.0f32])?;
            assert_eq!(table.values()?, [5.0 + store.num_workers() as f32]);
            fails(table.rows(&[0]), ErrorKind::Shape, &["\"step\"", "scalar"]);
            Ok(())
        });
    }

    #[also(local)]
    fn a_table_may_have_no_rows_or_no_columns(job: Job) {
        let updates =
            [Update::ASSIGN, Adagrad::new(0.1).rowwise(true).into(), Update::named("add")];
        for job in
            job.with(|config| config.updater("add", |rows| add_scaled(rows, 1.0))).both_modes()
        {
            job.run(|store, _| {
                let none: &[f32] = &[];
                for (shape, update) in [[0, 3], [3, 0], [0, 0]]
                    .iter()
                    .flat_map(|shape| updates.iter().map(move |update| (shape, update)))
                {
                    let init = Init::value(none).shape(shape).update(update.clone());
                    let table = store.init("w", init.partition(Partition::Hash))?;
                    let ids: Vec<usize> = (0..table.len()).collect();
                    table.pushpull(none, &mut [0f32; 0])?;
                    table.push_rows(&ids, none)?;
                    table.write_rows(&ids, none)?;
                    assert_eq!((table.values()?, table.rows(&ids)?), (vec![], vec![]));
                    store.delete("w")?;
                }
                Ok(())
            });
        }
    }

    /// Each server's updater signs the rows that it holds.
    fn rows_live_where_their_partition_says(job: Job) {
        let (job, mut servers) = (job.servers(3), Vec::new());
        let mut root = "127.0.0.1:0".to_owned();
        for id in 0..3 {
            let sign = move |mut rows: Rows<'_>| {
                rows.stored.as_mut_slice::<f32>().unwrap().fill(id as f32);
                Ok(())
            };
            let mut part = job.with(|config| config.updater("sign", sign)).at(&root);
            part.add_server(id, |server, _| server.run());
            root = part.root.clone();
            servers.push(part);
        }
        job.at(&root).run(|store, _| {
            let homes = |key, rows, partition| {
                let init = zeros(&[rows]).update(Update::named("sign")).partition(partition);
                store.init(key, init)?.pushpull_async(vec![0.0f32; rows])?.wait()
            };
            let shares = |homes: &[f32]| {
                [0.0, 1.0, 2.0].map(|id| homes.iter().filter(|&&home| home == id).count())
            };
            let small = [
                homes(0, 2, Partition::Auto)?,
                homes(1, 2, Partition::Auto)?,
                homes(2, 2, Partition::Auto)?,
            ];
            assert_eq!(
                small,
                [[0.0; 2], [1.0; 2], [2.0; 2]],
                "small tables are whole, and spread out"
            );
            assert_eq!(shares(&homes(3, 600_000, Partition::Auto)?), [200_000; 3]);
            assert_eq!(homes(4, 6, Partition::Range)?, [0.0, 0.0, 1.0, 1.0, 2.0, 2.0]);
            assert_eq!(shares(&homes(5, 3000, Partition::Hash)?[..30]), [10; 3]);
            assert_eq!(homes(6, 4, Partition::Book((&[2, 0, 0, 2]).into()))?, [2.0, 0.0, 0.0, 2.0]);
            Ok(())
        });
        servers.into_iter().for_each(Cluster::finish);
    }

    fn a_book_must_give_each_row_a_server(job: Job) {
        job.run(|store, _| {
            let by =
                |book: &[i64]| store.init("w", zeros(&[2]).partition(Partition::Book(book.into())));
            fails(by(&[0]), ErrorKind::Shape, &["1 entries", "2 rows"]);
            fails(by(&[0, 2]), ErrorKind::Invalid, &["row 1", "server 2"]);
            fails(by(&[-1, 0]), ErrorKind::Invalid, &["-1"]);
            by(&[1, 1])
        });
    }

    fn servers_may_bring_their_own_rows(job: Job) {
        let serve = |server, id| bring(server, if id == 0 { &[4, 0, 3] } else { &[2, 1] });
        job.sync(2).lanes(2).start_with("127.0.0.1:0", serve).run(|store, _| {
            let table = store.table("feat")?;
            assert_eq!(table.shape(), [5, 2]);
            table.push_rows(&[1], &[10.0f32, 0.0])?;
            assert_eq!(table.values()?, [0.0, 0.0, 21.0, -1.0, 2.0, -2.0, 3.0, -3.0, 4.0, -4.0]);
            Ok(())
        });
    }

    fn shards_with_a_gap_or_an_overlap_are_refused(job: Job) {
        let refuses = |serve, why| {
            for ending in job.start_with("127.0.0.1:0", serve).endings() {
                fails(ending, ErrorKind::Config, &["\"feat\"", why]);
            }
        };
        refuses(|server, id| bring(server, &[2 * id as i32]), "no server brings row 1");
        refuses(|server, _| bring(server, &[0]), "servers 0 and 1 both bring row 0");
    }

    #[also(local)]
    fn an_empty_buffer_is_zeroed_and_serves_as_input_and_output(job: Job) {
        job.run(|store, _| {
            let table = store.init("w", sums(&[1000, 300]).fill(Fill::Constant(1.0)))?;
            let mut buffer = store.empty(table.shape(), table.dtype())?;
            table.assert_same(buffer.as_slice().unwrap(), &table.ramp(0));
            table.pull(&mut buffer)?;
            table.call().pushpull_in_place(&mut buffer).run()?;
            table.assert_same(buffer.as_slice().unwrap(), &vec![2.0; 300_000]);
            assert_eq!(store.empty(&[0, 3], DType::F32)?.as_slice::<f32>(), Some(&[][..]));
            Ok(())
        });
    }
);
