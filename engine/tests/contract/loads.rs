//! What a load keeps and what it refuses, and the names of folders.

use crate::harness::*;

contract!(
    #[also(local)]
    fn a_load_refuses_a_table_that_was_not_saved_or_was_saved_otherwise(job: Job) {
        let folder = tempfile::tempdir().unwrap();
        job.sync(2).run(|store, _| {
            let same = store.init("same", Init::value(&[1.0f32]))?;
            store.init("odd", zeros(&[4]))?;
            store.save(&folder)?;
            same.write(&[2.0f32])?;
            store.delete("odd")?;
            for (key, init, why) in [
                ("new", zeros(&[4]), "is not in the checkpoint"),
                ("odd", zeros(&[6]), "was saved as float32 of shape (4,)"),
                ("odd", Init::zeros(&[4], DType::I32), "is int32"),
            ] {
                store.init(key, init)?;
                fails(store.load(&folder), ErrorKind::BadCheckpoint, &[key, why]);
                assert_eq!((same.values()?, store.keys()?.len()), (vec![2.0], 2));
                store.delete(key)?;
            }
            Ok(())
        });
    }

    fn a_load_keeps_a_chosen_reduction_and_a_rule_where_none_was_saved(job: Job) {
        let folder = tempfile::tempdir().unwrap();
        Job::new(Net::Local).run(|store, _| {
            store.init("was a sum", sums(&[1]))?;
            store.init("was a mean", sums(&[1]).reduce(Reduce::Mean))?;
            store.init("takes the saved", sums(&[1]).reduce(Reduce::Mean))?;
            store.init("had no rule", zeros(&[1]))?;
            store.save(&folder)
        });
        job.sync(2).run(|store, _| {
            let tables = [
                (store.init("was a sum", zeros(&[1]).reduce(Reduce::Mean))?, 1.0),
                (store.init("was a mean", zeros(&[1]).reduce(Reduce::Sum))?, 2.0),
                (store.init("takes the saved", zeros(&[1]))?, 1.0),
                (store.init("had no rule", zeros(&[1]))?, -6.0),
            ];
            // Its momentum must not outlive the load.
            tables[3].0.set_optimizer(Sgd::new(3.0).momentum(0.5))?;
            tables[3].0.push(&[1.0f32])?;
            store.load(&folder)?;
            for (table, expected) in tables {
                table.push(&[1.0f32])?;
                assert_eq!(table.values()?, [expected], "{}", table.key());
            }
            Ok(())
        });
    }
);

#[test]
fn a_url_is_no_folder() {
    let store = create(Kind::Local, &Config::default()).unwrap();
    for url in ["s3://bucket/run", "gs:/bucket", "git+ssh://host/run"] {
        fails(store.save(url), ErrorKind::Invalid, &["is a URL"]);
        fails(store.load(url), ErrorKind::Invalid, &["is a URL"]);
    }
}
