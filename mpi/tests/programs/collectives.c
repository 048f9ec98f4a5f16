/* Collectives and communicators, where mpi4py's tests do not reach. It needs three ranks or more. */
#include <pthread.h>
#include <sys/mman.h>

#include "check.h"

static pthread_t main_thread;
static int stride;

/* Composes the maps x -> a x + b, which lie `stride` numbers apart. The order matters. */
static void compose(void *in, void *inout, int *len, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    CHECK(pthread_equal(pthread_self(), main_thread) && bytes >= 2 * (int)sizeof(int));
    for (int *first = in, *then = inout, i = 0; i < *len; i++, first += stride, then += stride)
        then[1] += then[0] * first[1], then[0] *= first[0];
}

/* The `b` of the ranks before `end`, of which each has x -> 2 x + rank. */
static int composed(int end) {
    return end ? 2 * composed(end - 1) + end - 1 : 0;
}

static void a_user_operator_runs_in_rank_order_on_the_callers_thread(void) {
    MPI_Op op;
    main_thread = pthread_self();
    MPI_Op_create(compose, 0, &op);
    /* Many short elements with gaps, and one that is longer than a mebibyte. */
    for (int is_long = 0; is_long < 2; is_long++) {
        int count = is_long ? 1 : 6000 * size, *own = calloc(600000, sizeof(int)), *result = calloc(600000, sizeof(int));
        MPI_Datatype data, type;
        MPI_Request request;
        stride = is_long ? 300000 : 3;
        MPI_Type_contiguous(stride - 1, MPI_INT, &data);
        MPI_Type_create_resized(data, 0, stride * sizeof(int), &type);
        MPI_Type_commit(&type);
        int last = (count - 1) * stride;
        for (int at = 0; at <= last; at += stride) own[at] = 2, own[at + 1] = rank;
        MPI_Scan(own, result, count, type, op, WORLD);
        CHECK(result[last + 1] == composed(rank + 1));
        MPI_Reduce(own, result, count, type, op, 1, WORLD);
        CHECK(rank != 1 || result[last + 1] == composed(size));
        if (!is_long) MPI_Reduce_scatter_block(own, result, 6000, type, op, WORLD), CHECK(result[1] == composed(size));
        result[last + 1] = -1;
        MPI_Iallreduce(own, result, count, type, op, WORLD, &request);
        MPI_Type_free(&type);
        if (rank % 2) usleep(100000); /* tagwire's own thread takes over */
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(result[last + 1] == composed(size) && result[last + stride - 1] == 0);
    }
}

static void persistent_collectives_start_in_any_order(void) {
    int sum = 0, word = 0;
    MPI_Request requests[2];
    MPI_Allreduce_init(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[0]);
    MPI_Bcast_init(&word, 1, MPI_INT, 0, WORLD, MPI_INFO_NULL, &requests[1]);
    for (int round = 1; round < 20; round++) {
        word = rank ? 0 : round;
        MPI_Start(&requests[rank % 2]), MPI_Start(&requests[1 - rank % 2]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(word == round && sum == size * (size - 1) / 2);
    }
}

static void long_collectives_only_read_what_is_sent(void) {
    enum { N = 100000 };
    int *own = mmap(NULL, sizeof(int[size][N]), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int *got = malloc(sizeof(int[size][N]));
    for (int i = 0; i < size * N; i++) own[i] = i + rank;
    mprotect(own, sizeof(int[size][N]), PROT_READ);
    for (int round = 0; round < 6; round++) {
        int n = round % 2 ? N : 3, ranks = size * (size - 1) / 2;
        MPI_Bcast(rank == 1 ? own : got, n, MPI_INT, 1, WORLD);
        CHECK(rank == 1 || got[n - 1] == n);
        MPI_Allreduce(own, got, n, MPI_INT, MPI_SUM, WORLD);
        CHECK(got[n - 1] == (n - 1) * size + ranks);
        MPI_Reduce_scatter_block(own, got, n, MPI_INT, MPI_SUM, WORLD);
        CHECK(got[0] == rank * n * size + ranks);
        MPI_Allgather(own, n, MPI_INT, got, n, MPI_INT, WORLD);
        CHECK(got[left * n + n - 1] == n - 1 + left);
        MPI_Alltoall(own, n, MPI_INT, got, n, MPI_INT, WORLD);
        CHECK(got[left * n] == rank * n + left);
    }
}

static void some_ranks_make_a_communicator_without_the_others(void) {
    MPI_Group all, two;
    MPI_Comm comm;
    int got[2];
    if (rank != 0 && rank != 2) return;
    MPI_Comm_group(WORLD, &all);
    MPI_Group_incl(all, 2, (int[]){2, 0}, &two);
    MPI_Comm_create_group(WORLD, two, 9, &comm);
    MPI_Allgather(&rank, 1, MPI_INT, got, 1, MPI_INT, comm);
    CHECK(got[0] == 2 && got[1] == 0);
}

static void a_split_by_resource_needs_a_hint(void) {
    MPI_Comm none, host;
    MPI_Info info;
    int ranks;
    MPI_Info_create(&info);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_RESOURCE_GUIDED, 0, info, &none);
    MPI_Info_set(info, "mpi_hw_resource_type", "mpi_shared_memory");
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_RESOURCE_GUIDED, 0, info, &host);
    MPI_Comm_size(host, &ranks);
    CHECK(none == MPI_COMM_NULL && ranks == size);
}

static void an_intercommunicator_splits_and_merges(void) {
    int side = rank % 2, theirs = 0, sum, place, remote;
    MPI_Comm half, inter, firsts, merged;
    MPI_Comm_split(WORLD, side, -rank, &half);
    int last = size - 1, other_leader = last % 2 == side ? last - 1 : last;
    MPI_Intercomm_create(half, 0, WORLD, other_leader, 3, &inter);
    for (int other = 1 - side; other < size; other += 2) theirs += other;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(sum == theirs);
    MPI_Comm_split(inter, rank < 2 ? 0 : MPI_UNDEFINED, 0, &firsts);
    if (rank >= 2) return CHECK(firsts == MPI_COMM_NULL);
    MPI_Sendrecv(&rank, 1, MPI_INT, 0, 0, &remote, 1, MPI_INT, MPI_ANY_SOURCE, 0, firsts, MPI_STATUS_IGNORE);
    MPI_Intercomm_merge(firsts, rank == 0, &merged);
    MPI_Comm_rank(merged, &place);
    CHECK(remote == 1 - rank && place == 1 - rank);
}

/* In a periodic dimension of one rank, both neighbours are the rank itself. */
static void neighbour_blocks_keep_their_direction(void) {
    int got[4];
    MPI_Comm grid;
    MPI_Cart_create(WORLD, 2, (int[]){1, size}, (int[]){1, 0}, 0, &grid);
    memset(got, -1, sizeof got);
    MPI_Neighbor_alltoall((int[]){0, 1, 2, 3}, 1, MPI_INT, got, 1, MPI_INT, grid);
    CHECK(got[0] == 1 && got[1] == 0 && got[2] == (rank ? 3 : -1) && got[3] == (right ? 2 : -1));
}

static void the_shared_file_pointer_gives_each_write_its_own_place(void) {
    int got[size * 11], seen = 0, count;
    MPI_File file;
    MPI_Status status;
    MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
    MPI_File_open(WORLD, "shared.bin", MPI_MODE_CREATE | MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file);
    MPI_File_set_atomicity(file, 1);
    MPI_File_write_ordered(file, &rank, 1, MPI_INT, &status);
    for (int i = 0; i < 10; i++) MPI_File_write_shared(file, &rank, 1, MPI_INT, &status);
    MPI_Barrier(WORLD);
    MPI_File_read_at(file, 0, got, size * 11, MPI_INT, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    for (int i = 0; i < count; i++) seen += got[i] == rank;
    CHECK(count == size * 11 && got[rank] == rank && seen == 11);
    MPI_File_close(&file);
}

int main(int argc, char **argv) {
    return run_case(argc, argv, (struct test_case[]){
        CASE(a_user_operator_runs_in_rank_order_on_the_callers_thread), CASE(persistent_collectives_start_in_any_order),
        CASE(long_collectives_only_read_what_is_sent), CASE(some_ranks_make_a_communicator_without_the_others),
        CASE(an_intercommunicator_splits_and_merges), CASE(neighbour_blocks_keep_their_direction),
        CASE(the_shared_file_pointer_gives_each_write_its_own_place), CASE(a_split_by_resource_needs_a_hint), {0}});
}
