//! Leading the servers through a save or a load, a task at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Coordinator;
use crate::error::{Result, bail};
use crate::protocol::checkpoint::{CheckpointTask, LoadTarget, Progress, TaskReport};
use crate::protocol::control::{MemberId, Notice};
use crate::protocol::limits::check_manifest_size;

/// The task that the servers are working on, and what they have reported of it.
pub(super) struct CheckpointJob {
    task: Arc<CheckpointTask>,
    reports: Vec<TaskReport>,
    progress: BTreeMap<MemberId, Progress>,
}

impl Coordinator {
    /// `result` is how the save or load ends if the task goes well.
    pub(super) fn assign_task(&mut self, task: CheckpointTask, result: Result<()>) {
        let servers = if task.is_for_one() { 1 } else { self.servers.len() };
        let progress =
            self.checkpoint.take().map(|checkpoint| checkpoint.progress).unwrap_or_default();
        let task = Arc::new(task);
        self.order_first(servers, Notice::Task(task.clone()), None, result);
        self.checkpoint = Some(CheckpointJob { task, reports: Vec::new(), progress });
    }

    pub(super) fn take_report(&mut self, server: MemberId, report: TaskReport) {
        let Some(place) = self.stage.waiting().iter().position(|&member| member == server) else {
            return;
        };
        let Some(checkpoint) = &mut self.checkpoint else { return };
        let TaskReport::Progress(progress) = report else { return checkpoint.reports.push(report) };
        checkpoint.progress.insert(server, progress);
        // Only the first server's reports are passed on, so notices do not grow with their number.
        if place == 0 {
            let sum =
                checkpoint.progress.values().fold(Progress::default(), |sum, part| Progress {
                    done: sum.done.saturating_add(part.done),
                    total: sum.total.saturating_add(part.total),
                });
            let callers = self.changes.iter().flat_map(|change| &change.callers);
            self.outbox.extend(callers.map(|&(member, _)| (member, Notice::Progress(sum))));
        }
    }

    /// Assigns the task after the one that has ended with `result`, or returns how the change ends.
    pub(super) fn advance_checkpoint(&mut self, result: Result<()>) -> Option<Result<()>> {
        let Some(checkpoint) = &mut self.checkpoint else { return Some(result) };
        let task = checkpoint.task.clone();
        let reports = std::mem::take(&mut checkpoint.reports);
        if matches!(
            *task,
            CheckpointTask::Commit(_) | CheckpointTask::Overwrite { .. } | CheckpointTask::Abandon
        ) {
            self.checkpoint = None;
            return Some(result);
        }
        match result.and_then(|()| self.next_task(&task, reports)) {
            Ok(next) => self.assign_task(next, Ok(())),
            Err(error) => self.assign_task(CheckpointTask::Abandon, Err(error)),
        }
        None
    }

    fn next_task(
        &mut self,
        ended: &CheckpointTask,
        mut reports: Vec<TaskReport>,
    ) -> Result<CheckpointTask> {
        // A caller that has given up may have gone on training during the save or the load.
        if self.changes[0].abandoned {
            bail!(Disagreement, "a worker gave up or died meanwhile, so nothing was changed");
        }
        match (ended, reports.pop()) {
            (CheckpointTask::Measure { folder, .. }, last) => {
                let sizes = reports.into_iter().chain(last).map(|report| match report {
                    TaskReport::Measured(bytes) => bytes,
                    _ => 0,
                });
                check_manifest_size(sizes.fold(0, u64::saturating_add))?;
                Ok(CheckpointTask::Begin(folder.clone()))
            }
            (CheckpointTask::Begin(folder), Some(TaskReport::Begun(save))) => {
                let tables = self.catalog.tables().map(|table| table.id).collect();
                Ok(CheckpointTask::Write { folder: folder.clone(), save, tables })
            }
            (CheckpointTask::Write { .. }, last) => {
                let files = reports.into_iter().chain(last).flat_map(|report| match report {
                    TaskReport::Written(files) => files,
                    _ => Vec::new(),
                });
                Ok(CheckpointTask::Commit(files.collect()))
            }
            (
                CheckpointTask::Inspect { folder, .. },
                Some(TaskReport::Found { manifest_crc, tables }),
            ) => {
                let affected = tables.iter().filter_map(|(spec, _)| self.catalog.get(&spec.key));
                self.changes[0].open.check(affected)?;
                let targets = self.catalog.plan_load(tables, &self.lanes(), self.workers.len())?;
                Ok(CheckpointTask::Prepare { folder: folder.clone(), manifest_crc, targets })
            }
            (CheckpointTask::Prepare { targets, .. }, _) => Ok(self.enter_loaded_tables(targets)),
            _ => bail!(Io, "server 0 did not answer as it should"),
        }
    }

    /// Enters the loaded tables in the catalog. From here on there is no way back.
    fn enter_loaded_tables(&mut self, targets: &[LoadTarget]) -> CheckpointTask {
        let mut replaced = Vec::new();
        for LoadTarget { table, exists } in targets {
            if *exists {
                let (rule, own_rule) = (table.spec.rule.clone(), table.spec.own_rule);
                self.announce(&Notice::Reloaded { key: table.spec.key.clone(), rule, own_rule });
                self.catalog.replace_description(table.clone());
                continue;
            }
            if let Some(old) = self.catalog.remove(&table.spec.key) {
                self.announce(&Notice::Delete(old.id));
                replaced.push(old.id);
            }
            self.announce(&Notice::Create(table.clone()));
            self.catalog.insert(table.clone());
        }
        CheckpointTask::Overwrite { replaced }
    }
}
