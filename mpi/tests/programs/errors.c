/* Bad arguments, wrong calls and lost ranks are errors that say what happened. */
#include <signal.h>

#include "check.h"

static int calls, last_code;

static void note(MPI_Comm *comm, int *code, ...) {
    CHECK(*comm != MPI_COMM_NULL);
    calls++, last_code = *code;
}

/* The call returns an error of the class, and has told the handler of it once. */
#define FAILS(class, call) (calls = 0, CHECK(class_of(call) == class && calls == 1 && class_of(last_code) == class))

static void use_handler(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(note, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
}

static void bad_arguments_give_their_classes(void) {
    int data[2] = {0};
    MPI_Datatype uncommitted, huge;
    MPI_Comm freed, stale;
    MPI_Request request = 12345;
    use_handler();
    MPI_Type_contiguous(2, MPI_INT, &uncommitted);
    MPI_Comm_dup(WORLD, &freed);
    stale = freed;
    MPI_Comm_free(&freed);
    FAILS(MPI_ERR_COMM, MPI_Send(data, 1, MPI_INT, 0, 0, MPI_COMM_NULL));
    FAILS(MPI_ERR_COMM, MPI_Barrier(stale));
    FAILS(MPI_ERR_COMM, MPI_Barrier(MPI_INT));
    FAILS(MPI_ERR_TYPE, MPI_Send(data, 1, MPI_DATATYPE_NULL, 0, 0, WORLD));
    FAILS(MPI_ERR_TYPE, MPI_Send(data, 1, uncommitted, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Send(data, -1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_COUNT, MPI_Send_c(data, 1L << 62, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Send(data, 1, MPI_INT, size, 0, WORLD));
    FAILS(MPI_ERR_RANK, MPI_Send(data, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD));
    FAILS(MPI_ERR_TAG, MPI_Send(data, 1, MPI_INT, 0, MPI_ANY_TAG, WORLD));
    FAILS(MPI_ERR_TAG, MPI_Recv(data, 1, MPI_INT, 0, -7, WORLD, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_BUFFER, MPI_Send(NULL, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_BUFFER, MPI_Bsend(data, 1, MPI_INT, 0, 0, WORLD));
    FAILS(MPI_ERR_ROOT, MPI_Bcast(data, 1, MPI_INT, size, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_FLOAT, MPI_BAND, WORLD));
    FAILS(MPI_ERR_OP, MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_INT, MPI_OP_NULL, WORLD));
    FAILS(MPI_ERR_REQUEST, MPI_Wait(&request, MPI_STATUS_IGNORE));
    FAILS(MPI_ERR_GROUP, MPI_Group_size(MPI_GROUP_NULL, data));
    FAILS(MPI_ERR_TOPOLOGY, MPI_Cartdim_get(WORLD, data));
    FAILS(MPI_ERR_ARG, MPI_Comm_rank(WORLD, NULL));
    FAILS(MPI_ERR_ARG, MPI_Type_vector_c(1L << 40, 1L << 40, 1, MPI_INT, &huge));
    /* None of it has harmed the communicator. */
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
}

static void a_truncated_message_is_used_up(void) {
    static char sent[300000], room[300000];
    use_handler();
    memset(sent, 7, sizeof sent);
    for (int len = 30; len <= (int)sizeof sent; len *= 100) {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        memset(room, 0, sizeof room);
        MPI_Isend(sent, len, MPI_CHAR, right, 1, WORLD, &requests[0]);
        FAILS(MPI_ERR_TRUNCATE, MPI_Recv(room, len / 2, MPI_CHAR, left, 1, WORLD, &statuses[0]));
        CHECK(statuses[0].MPI_SOURCE == left && statuses[0].MPI_TAG == 1 && room[len / 2] == 0);
        MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
        MPI_Irecv(room, 1, MPI_CHAR, left, MPI_ANY_TAG, WORLD, &requests[1]);
        MPI_Isend(sent, len, MPI_CHAR, right, 2, WORLD, &requests[0]);
        FAILS(MPI_ERR_IN_STATUS, MPI_Waitall(2, requests, statuses));
        CHECK(statuses[0].MPI_ERROR == MPI_SUCCESS && class_of(statuses[1].MPI_ERROR) == MPI_ERR_TRUNCATE);
        CHECK(statuses[1].MPI_TAG == 2 && requests[1] == MPI_REQUEST_NULL);
    }
}

static void an_unsupported_function_names_itself(void) {
    MPI_Win window;
    use_handler();
    FAILS(MPI_ERR_UNSUPPORTED_OPERATION, MPI_Win_create(&window, 4, 1, MPI_INFO_NULL, WORLD, &window));
    CHECK(text_has(last_code, "MPI_Win_create"));
}

static void forgive(MPI_Comm *comm, int *code, ...) { *code = MPI_SUCCESS; }

static void a_call_returns_the_code_that_its_handler_leaves(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(forgive, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    CHECK(MPI_Send(NULL, 0, MPI_INT, size, 0, WORLD) == MPI_SUCCESS);
}

static void mismatched_collectives_are_reported(void) {
    int data[2] = {0};
    MPI_Comm comms[2];
    use_handler();
    for (int i = 0; i < 2; i++) MPI_Comm_dup(WORLD, &comms[i]);
    FAILS(MPI_ERR_NOT_SAME, rank ? MPI_Barrier(comms[0]) : MPI_Bcast(data, 1, MPI_INT, 0, comms[0]));
    CHECK(text_has(last_code, "barrier") && text_has(last_code, "broadcast"));
    FAILS(MPI_ERR_NOT_SAME, MPI_Allreduce(MPI_IN_PLACE, data, rank ? 1 : 2, MPI_INT, MPI_SUM, comms[1]));
}

/* The job fails, so `run_case` prints nothing. */
static void fatal_dead_rank(void) {
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGKILL);
    MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

static void fatal_buffered_send(void) {
    static char room[1000];
    MPI_Buffer_attach(room, sizeof room);
    MPI_Barrier(WORLD);
    if (rank == 1) raise(SIGKILL);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    CHECK(class_of(MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE)) == MPI_ERR_PROC_ABORTED);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    MPI_Bsend(NULL, 0, MPI_INT, 1, 0, WORLD);
}

static void fatal_bad_rank(void) {
    MPI_Send(NULL, 0, MPI_INT, 99, 0, WORLD);
}

static void fatal_abort(void) {
    MPI_Barrier(WORLD);
    if (rank == 1) MPI_Abort(WORLD, 42);
    MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    return run_case(argc, argv, (struct test_case[]){
        CASE(bad_arguments_give_their_classes), CASE(a_truncated_message_is_used_up),
        CASE(an_unsupported_function_names_itself), CASE(mismatched_collectives_are_reported),
        CASE(a_call_returns_the_code_that_its_handler_leaves),
        CASE(fatal_dead_rank), CASE(fatal_buffered_send), CASE(fatal_bad_rank), CASE(fatal_abort), {0}});
}
