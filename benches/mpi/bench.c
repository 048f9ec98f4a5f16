/* The workloads of `tagwire bench` on MPI, for scripts/compare-mpi. docs/performance.md defines them.
 * Arguments: a workload, then sizes. Rank 0 prints "SIZE MICROSECONDS" for each. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORLD MPI_COMM_WORLD
#define GO_TAG 32000

struct trial {
    int me, size_of_job;
    int bytes;    /* of one message or part */
    int messages; /* in one round */
    char *source, *target;
    MPI_Request *pending;
    MPI_Win window;
};

static void send_one(struct trial *t, int tag, int bytes) { MPI_Send(t->source, bytes, MPI_CHAR, 1 - t->me, tag, WORLD); }
static void receive_one(struct trial *t, int tag, int bytes) {
    MPI_Recv(t->target, bytes, MPI_CHAR, 1 - t->me, tag, WORLD, MPI_STATUS_IGNORE);
}
static void post_all(struct trial *t, int tag_step) {
    for (int i = 0; i < t->messages; i++)
        MPI_Irecv(t->target + (size_t)i * t->bytes, t->bytes, MPI_CHAR, 0, i * tag_step, WORLD, t->pending + i);
}
static void finish_all(struct trial *t) { MPI_Waitall(t->messages, t->pending, MPI_STATUSES_IGNORE); }

static void pingpong(struct trial *t, int number) {
    for (int sender = 0; sender < 2 && t->me < 2; sender++) (t->me == sender ? send_one : receive_one)(t, 0, t->bytes);
}

static void handoff(struct trial *t, int number) {
    for (int sender = 0; sender < 2 && t->me < 2; sender++) {
        char value = number + sender, differs = 0;
        if (t->me == sender) {
            memset(t->source, value, t->bytes);
            send_one(t, 0, t->bytes);
            continue;
        }
        receive_one(t, 0, t->bytes);
        const char *arrived = t->target;
        for (int i = 0, count = t->bytes; i < count; i++) differs |= arrived[i] ^ value;
        if (differs) MPI_Abort(WORLD, 1);
    }
}

static void stream(struct trial *t, int number) {
    if (t->me == 0) {
        for (int i = 0; i < t->messages; i++) MPI_Isend(t->source, t->bytes, MPI_CHAR, 1, 0, WORLD, t->pending + i);
        finish_all(t);
        receive_one(t, GO_TAG, 0);
    } else if (t->me == 1) {
        post_all(t, 0);
        finish_all(t);
        send_one(t, GO_TAG, 0);
    }
}

static void match(struct trial *t, int number) {
    if (t->me == 0) {
        receive_one(t, GO_TAG, 0);
        for (int tag = t->messages - 1; tag >= 0; tag--) send_one(t, tag, t->bytes);
    } else if (t->me == 1) {
        post_all(t, 1);
        send_one(t, GO_TAG, 0);
        finish_all(t);
    }
}

static void exchange(struct trial *t, int number) {
    if (t->me > 1) return;
    MPI_Irecv(t->target, t->bytes, MPI_CHAR, 1 - t->me, 0, WORLD, t->pending);
    send_one(t, 0, t->bytes);
    finish_all(t);
}
static void halo(struct trial *t, int number) { exchange(t, number); }

static void put(struct trial *t, int number) {
    if (t->me != 0) return;
    MPI_Put(t->source, t->bytes, MPI_CHAR, 1, 0, t->bytes, MPI_CHAR, t->window);
    MPI_Win_flush(1, t->window);
}
static void get(struct trial *t, int number) {
    if (t->me != 0) return;
    MPI_Get(t->target, t->bytes, MPI_CHAR, 1, 0, t->bytes, MPI_CHAR, t->window);
    MPI_Win_flush(1, t->window);
}
static void fetch_add(struct trial *t, int number) {
    if (t->me != 0) return;
    MPI_Fetch_and_op(t->source, t->target, MPI_UINT64_T, 1, 0, MPI_SUM, t->window);
    MPI_Win_flush(1, t->window);
}

static void barrier(struct trial *t, int number) { MPI_Barrier(WORLD); }
static void broadcast(struct trial *t, int number) {
    MPI_Bcast(t->target, t->bytes, MPI_CHAR, number % t->size_of_job, WORLD);
}
/* tagwire's broadcast hears from every rank, which MPI's need not. */
static void broadcast_with_barrier(struct trial *t, int number) { broadcast(t, number), barrier(t, number); }
static void allreduce(struct trial *t, int number) {
    MPI_Allreduce(MPI_IN_PLACE, t->target, t->bytes / sizeof(float), MPI_FLOAT, MPI_SUM, WORLD);
}
static void allgather(struct trial *t, int number) {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, t->target, t->bytes, MPI_CHAR, WORLD);
}

/* tagwire does not copy a rank's own part, so neither must MPI. */
static void alltoall(struct trial *t, int number) {
    int lengths[t->size_of_job], starts[t->size_of_job];
    for (int rank = 0; rank < t->size_of_job; rank++) {
        lengths[rank] = t->bytes * (rank != t->me);
        starts[rank] = t->bytes * rank;
    }
    MPI_Alltoallv(t->source, lengths, starts, MPI_CHAR, t->target, lengths, starts, MPI_CHAR, WORLD);
}

typedef void round_fn(struct trial *, int number);

static round_fn *named(const char *name) {
#define KNOWN(function) if (strcmp(name, #function) == 0) return function;
    KNOWN(pingpong) KNOWN(handoff) KNOWN(stream) KNOWN(match) KNOWN(exchange) KNOWN(halo)
    KNOWN(put) KNOWN(get) KNOWN(fetch_add)
    KNOWN(barrier) KNOWN(broadcast) KNOWN(broadcast_with_barrier) KNOWN(allreduce) KNOWN(allgather) KNOWN(alltoall)
    fprintf(stderr, "there is no workload \"%s\"\n", name);
    exit(2);
}

/* Seconds on the slowest rank. */
static double batch(round_fn *one_round, struct trial *t, int rounds) {
    MPI_Barrier(WORLD);
    double own = -MPI_Wtime(), slowest;
    for (int number = 0; number < rounds; number++) one_round(t, number);
    own += MPI_Wtime();
    MPI_Allreduce(&own, &slowest, 1, MPI_DOUBLE, MPI_MAX, WORLD);
    return slowest;
}

static double median_round(round_fn *one_round, struct trial *t) {
    int rounds = 2;
    for (int long_enough = 0; long_enough < 2;)
        if (batch(one_round, t, rounds) >= 0.02) long_enough++;
        else long_enough = 0, rounds *= 2;
    double sorted[9];
    for (int count = 0; count < 9; count++) {
        double seconds = batch(one_round, t, rounds);
        int at = count;
        for (; at > 0 && sorted[at - 1] > seconds; at--) sorted[at] = sorted[at - 1];
        sorted[at] = seconds;
    }
    return sorted[4] / rounds;
}

int main(int argc, char **argv) {
    struct trial t;
    round_fn *one_round = named(argc > 1 ? argv[1] : "");
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &t.me);
    MPI_Comm_size(WORLD, &t.size_of_job);
    for (char **size = argv + 2; *size; size++) {
        t.bytes = atoi(*size);
        t.messages = one_round == pingpong || one_round == handoff ? 2 : 1;
        if (one_round == match) t.messages = t.bytes, t.bytes = 8;
        if (one_round == stream)
            for (t.messages = 64; t.messages > 1 && (size_t)t.messages * t.bytes > 64 << 20;) t.messages--;
        size_t room = (size_t)t.bytes * (t.messages + t.size_of_job) + 1;
        t.source = memset(malloc(room), 0x3c, room);
        t.target = memset(malloc(room), 0x3c, room);
        t.pending = calloc(t.messages, sizeof(MPI_Request));
        int is_one_sided = one_round == put || one_round == get || one_round == fetch_add;
        if (is_one_sided) {
            char *memory;
            MPI_Win_allocate(t.bytes, 1, MPI_INFO_NULL, WORLD, &memory, &t.window);
            memset(memory, 0x3c, t.bytes);
            MPI_Win_lock_all(0, t.window);
        }
        double seconds = median_round(one_round, &t) / t.messages;
        if (is_one_sided) MPI_Win_unlock_all(t.window), MPI_Win_free(&t.window);
        if (t.me == 0) printf("%s %f\n", *size, seconds * 1e6);
        free(t.source), free(t.target), free(t.pending);
    }
    MPI_Finalize();
}
