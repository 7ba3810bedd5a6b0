// Jobs whose workers and servers are threads. The argument is a path for their root.

#define _POSIX_C_SOURCE 200809L

#include <pthread.h>
#include <semaphore.h>

#include "check.h"

static const char *root;

typedef struct {
    RowireStore *store;
    // A round of `first` and of `second` needs both workers.
    RowireTable *first, *second;
    const char *rank, *timeout;
} Worker;

static RowireConfig *settings(const char *workers) {
    RowireConfig *config;
    OK(rowire_config_new(&config));
    OK(rowire_config_set(config, "root", root));
    OK(rowire_config_set(config, "interface", "lo"));
    OK(rowire_config_set(config, "workers", workers));
    OK(rowire_config_set(config, "servers", "1"));
    return config;
}

static void *serve(void *workers) {
    RowireConfig *config = settings(workers);
    OK(rowire_config_set(config, "server_id", "0"));
    RowireStatus status = rowire_serve(config);
    rowire_config_free(config);
    return (void *)(intptr_t)status;
}

static void *join(void *argument) {
    Worker *worker = argument;
    RowireConfig *config = settings("2");
    OK(rowire_config_set(config, "rank", worker->rank));
    OK(rowire_config_set(config, "timeout", worker->timeout));
    OK(rowire_create("dist_sync", config, &worker->store));
    rowire_config_free(config);
    worker->first = sums(worker->store, "first", 1);
    worker->second = sums(worker->store, "second", 1);
    return NULL;
}

static pthread_t server;
static Worker us, them;
static float one[] = {1}, out[1];

static void start(const char *our_timeout) {
    pthread_t other;
    us = (Worker){.rank = "0", .timeout = our_timeout};
    them = (Worker){.rank = "1", .timeout = "60"};
    CHECK(!pthread_create(&server, NULL, serve, "2") && !pthread_create(&other, NULL, join, &them));
    join(&us);
    CHECK(!pthread_join(other, NULL));
}

static RowireStatus served(void) {
    void *status;
    CHECK(!pthread_join(server, &status));
    return (RowireStatus)(intptr_t)status;
}

static RowireStatus end(void) {
    for (Worker **worker = (Worker *[]){&us, &them, NULL}; *worker; worker++) {
        rowire_store_free((*worker)->store);
        rowire_table_free((*worker)->first);
        rowire_table_free((*worker)->second);
    }
    return served();
}

static void post(void *semaphore, RowireStatus status) {
    OK(status);
    sem_post(semaphore);
}

static void a_call_that_waits_holds_up_no_other_tables_callback(void) {
    Record held = {0};
    sem_t done;
    float other[1];
    start("60");
    sem_init(&done, 0, 0);
    OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), RECORDED(&held)));
    OK(rowire_pull(us.second, NULL, ARRAY(other), OPTIONS(.callback = post, .user_data = &done)));
    CHECK(!sem_wait(&done) && held.count == 0);
    OK(rowire_push(them.first, NULL, FLOATS(2), NULL));
    OK(rowire_close(us.store));
    CHECK(held.count == 1 && held.status == ROWIRE_OK && out[0] == 3);
    OK(end());
}

static void an_abort_reaches_our_callbacks_and_names_us_to_the_others(void) {
    Record ours = {0};
    uint32_t rank = 9;
    float other[1];
    start("60");
    OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), RECORDED(&ours)));
    OK(rowire_abort(us.store, "out of coffee"));
    CHECK(ours.count == 1 && ours.status == ROWIRE_INTERRUPTED && strstr(ours.text, "out of coffee"));
    FAILS(rowire_pushpull(them.second, NULL, ARRAY(one), ARRAY(other), NULL), ROWIRE_PEER_LOST, "out of coffee");
    CHECK(!strcmp(rowire_last_peer(&rank), "worker") && rank == 0);
    CHECK(end() == ROWIRE_PEER_LOST);
}

static void a_worker_that_leaves_fails_the_callbacks_that_need_it(void) {
    Record ours = {0};
    start("60");
    OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), RECORDED(&ours)));
    OK(rowire_close(them.store));
    OK(rowire_wait(us.store));
    CHECK(ours.count == 1 && ours.status == ROWIRE_PEER_LOST && strstr(ours.text, "worker 1"));
    end();
}

static void *meet(void *store) {
    FAILS(rowire_barrier(store), ROWIRE_DEADLOCK, "first");
    return NULL;
}

static void waiting_for_a_round_that_a_barrier_holds_up_is_a_deadlock(void) {
    Record ours = {0};
    pthread_t other;
    start("60");
    OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), RECORDED(&ours)));
    CHECK(!pthread_create(&other, NULL, meet, them.store));
    OK(rowire_wait(us.store));
    CHECK(ours.count == 1 && ours.status == ROWIRE_DEADLOCK && !pthread_join(other, NULL));
    OK(rowire_push(them.first, NULL, ARRAY(one), NULL));
    OK(end());
}

static void *run_out_of_data(void *store) {
    OK(rowire_join(store));
    return NULL;
}

static void rounds_go_on_without_a_worker_that_has_run_out_of_data(void) {
    pthread_t other;
    start("60");
    CHECK(!pthread_create(&other, NULL, run_out_of_data, them.store));
    for (int i = 0; i < 3; i++) OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), NULL));
    OK(rowire_join(us.store));
    CHECK(!pthread_join(other, NULL));
    OK(rowire_pull(them.first, NULL, ARRAY(out), NULL));
    EQUAL(out, 3);
    OK(end());
}

typedef struct {
    RowireTable *table;
    sem_t *begun;
    Record seen;
    int accepted;
} Pusher;

static void *push_until_refused(void *argument) {
    Pusher *pusher = argument;
    while (rowire_push(pusher->table, NULL, ARRAY(one), RECORDED(&pusher->seen)) == ROWIRE_OK) {
        if (++pusher->accepted == 20) sem_post(pusher->begun);
    }
    return NULL;
}

static void no_callback_is_lost_when_threads_race_the_stores_end(void) {
    for (int round = 0; round < 100; round++) {
        RowireStore *store;
        Pusher pushers[3];
        pthread_t threads[3];
        sem_t begun;
        sem_init(&begun, 0, 0);
        OK(rowire_create("local", NULL, &store));
        RowireTable *table = sums(store, "raced", 1);
        for (int i = 0; i < 3; i++) {
            pushers[i] = (Pusher){.table = table, .begun = &begun};
            CHECK(!pthread_create(&threads[i], NULL, push_until_refused, &pushers[i]));
        }
        CHECK(!sem_wait(&begun));
        OK(round % 2 ? rowire_close(store) : rowire_abort(store, "enough"));
        for (int i = 0; i < 3; i++) {
            CHECK(!pthread_join(threads[i], NULL) && pushers[i].seen.count == pushers[i].accepted);
        }
        rowire_table_free(table);
        rowire_store_free(store);
    }
}

static void free_and_post(void *semaphore, RowireStatus status) {
    rowire_table_free(us.first);
    rowire_store_free(us.store);
    post(semaphore, status);
}

static void a_callback_may_free_the_last_handles(void) {
    sem_t done;
    sem_init(&done, 0, 0);
    OK(rowire_create("local", NULL, &us.store));
    us.first = sums(us.store, "first", 1);
    OK(rowire_push(us.first, NULL, ARRAY(one), OPTIONS(.callback = free_and_post, .user_data = &done)));
    CHECK(!sem_wait(&done));
}

static void post_timeout(void *semaphore, RowireStatus status) {
    FAILS(status, ROWIRE_TIMEOUT, "timeout setting");
    sem_post(semaphore);
}

static void a_call_that_nobody_waits_for_times_out(void) {
    sem_t done;
    start("3");
    sem_init(&done, 0, 0);
    OK(rowire_pushpull(us.first, NULL, ARRAY(one), ARRAY(out), OPTIONS(.callback = post_timeout, .user_data = &done)));
    CHECK(!sem_wait(&done));
    OK(rowire_push(them.first, NULL, ARRAY(one), NULL));
    OK(end());
}

static void a_guest_uses_a_pool_and_shuts_it_down(void) {
    RowireConfig *config = settings("0");
    RowireStore *guest;
    RowireTable *table;
    int32_t rank, workers, servers;
    CHECK(!pthread_create(&server, NULL, serve, "0"));
    OK(rowire_connect(config, &guest));
    OK(rowire_store_info(guest, &rank, &workers, &servers));
    CHECK(rank == -1 && workers == 0 && servers == 1);
    RowireInit *init = INIT(.value = FLOATS(5), .partition = ROWIRE_PARTITION_BOOK, .book = IDS(0));
    OK(rowire_init(guest, rowire_key_int(-1), init, &table));
    OK(rowire_set_optimizer(guest, RULE("sgd", {"lr", 2})));
    OK(rowire_pushpull(table, NULL, ARRAY(one), ARRAY(out), NULL));
    EQUAL(out, 3);
    OK(rowire_shutdown(guest));
    OK(served());
    rowire_table_free(table);
    rowire_store_free(guest);
    rowire_config_free(config);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    root = argv[1];
    RUN(a_call_that_waits_holds_up_no_other_tables_callback);
    RUN(an_abort_reaches_our_callbacks_and_names_us_to_the_others);
    RUN(a_worker_that_leaves_fails_the_callbacks_that_need_it);
    RUN(waiting_for_a_round_that_a_barrier_holds_up_is_a_deadlock);
    RUN(rounds_go_on_without_a_worker_that_has_run_out_of_data);
    RUN(no_callback_is_lost_when_threads_race_the_stores_end);
    RUN(a_callback_may_free_the_last_handles);
    RUN(a_call_that_nobody_waits_for_times_out);
    RUN(a_guest_uses_a_pool_and_shuts_it_down);
}
