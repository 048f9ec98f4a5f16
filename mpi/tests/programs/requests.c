/* What the standard promises of requests, probes and threads. It needs two ranks or more. */
#include <pthread.h>
#include <signal.h>

#include "check.h"

static int is_complete(MPI_Request request) {
    int flag;
    MPI_Request_get_status(request, &flag, MPI_STATUS_IGNORE);
    return flag;
}

static int was_cancelled(MPI_Request *request) {
    int flag;
    MPI_Status status;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

static void a_matched_probe_hides_its_message_but_does_not_receive_it(void) {
    int values[2] = {10, 20}, got;
    MPI_Request sends[2];
    MPI_Message message;
    MPI_Status status;
    for (int i = 0; i < 2; i++) MPI_Issend(&values[i], 1, MPI_INT, right, 5, WORLD, &sends[i]);
    MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
    MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(&sends[1], MPI_STATUS_IGNORE);
    CHECK(got == 20 && !is_complete(sends[0]));
    MPI_Barrier(WORLD);
    MPI_Mrecv(&got, 1, MPI_INT, &message, &status);
    CHECK(got == 10 && status.MPI_SOURCE == left && status.MPI_TAG == 5 && message == MPI_MESSAGE_NULL);
    MPI_Wait(&sends[0], MPI_STATUS_IGNORE);
}

static void requests_outlive_their_communicator_and_datatype(void) {
    static int sent[100000], got[200000];
    MPI_Comm comm;
    MPI_Datatype strided;
    MPI_Request requests[2], never;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_vector(100000, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    sent[99999] = rank + 1;
    MPI_Irecv(got, 1, strided, left, 0, comm, &requests[0]);
    if (rank == 0) MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 1, comm, &never);
    MPI_Issend(sent, 100000, MPI_INT, right, 0, comm, &requests[1]);
    MPI_Type_free(&strided);
    MPI_Comm_free(&comm);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(got[199998] == left + 1);
    MPI_Barrier(WORLD);
    if (rank == 0) MPI_Cancel(&never), CHECK(was_cancelled(&never));
}

static void a_freed_request_goes_on(void) {
    static int sent[2] = {1, 2}, got[3];
    MPI_Datatype strided;
    MPI_Request request;
    MPI_Type_vector(2, 1, 2, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Irecv(got, 1, strided, left, 0, WORLD, &request), MPI_Request_free(&request);
    MPI_Isend(sent, 2, MPI_INT, right, 0, WORLD, &request), MPI_Request_free(&request);
    MPI_Sendrecv(NULL, 0, MPI_INT, right, 0, NULL, 0, MPI_INT, left, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(got[0] == 1 && got[2] == 2);
}

static void waitany_takes_whichever_kind_ends(void) {
    int index;
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    MPI_Irecv(NULL, 0, MPI_INT, left, 0, WORLD, &requests[1]);
    if (rank == 0) usleep(50000); /* the others fall asleep */
    MPI_Ibarrier(WORLD, &requests[2]);
    MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == 2);
    MPI_Barrier(WORLD);
    MPI_Send(NULL, 0, MPI_INT, right, 0, WORLD);
    MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == 1);
    MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == MPI_UNDEFINED);
}

static void *cancel_later(void *request) {
    usleep(50000);
    MPI_Cancel(request);
    return NULL;
}

static void another_thread_cancels_a_wait(void) {
    MPI_Request request, copy;
    pthread_t thread;
    MPI_Irecv(NULL, 0, MPI_INT, left, 0, WORLD, &request);
    copy = request;
    pthread_create(&thread, NULL, cancel_later, &copy);
    CHECK(was_cancelled(&request));
    pthread_join(thread, NULL);
}

enum { THREADS = 4 };
static MPI_Comm own[THREADS];

static void *exchange(void *argument) {
    int me = (int)(long)argument, got, sum;
    for (int round = 0; round < 200; round++) {
        MPI_Sendrecv(&round, 1, MPI_INT, right, me, &got, 1, MPI_INT, left, me, WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(&me, &sum, 1, MPI_INT, MPI_SUM, own[me]);
        CHECK(got == round && sum == me * size);
    }
    return NULL;
}

static void threads_communicate_at_once(void) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &own[i]);
    for (long i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, exchange, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static pthread_barrier_t in_step;
static MPI_Request *of_all_threads;

/* Each thread has one rank for its partner, and only the first thread waits. */
static void *exchange_for_the_first(void *argument) {
    int partner = (int)(long)argument;
    for (int len = 1; len <= 3 << 20; len *= 3) {
        char *sent = memset(malloc(len), rank + 1, len), *got = calloc(len, 1);
        MPI_Isend(sent, len, MPI_CHAR, partner, 0, WORLD, of_all_threads + 2 * partner);
        MPI_Irecv(got, len, MPI_CHAR, partner, 0, WORLD, of_all_threads + 2 * partner + 1);
        pthread_barrier_wait(&in_step);
        if (partner == 0) MPI_Waitall(2 * size, of_all_threads, MPI_STATUSES_IGNORE);
        pthread_barrier_wait(&in_step);
        CHECK(got[0] == partner + 1 && got[len - 1] == partner + 1);
        free(sent), free(got);
    }
    return NULL;
}

static void one_thread_waits_for_the_requests_of_all(void) {
    pthread_t threads[size];
    of_all_threads = calloc(2 * size, sizeof(MPI_Request));
    pthread_barrier_init(&in_step, NULL, size);
    for (long i = 0; i < size; i++) pthread_create(&threads[i], NULL, exchange_for_the_first, (void *)i);
    for (int i = 0; i < size; i++) pthread_join(threads[i], NULL);
}

static volatile sig_atomic_t bursts_received;
static void count_burst(int number) { bursts_received++; }

static void a_burst_arrives_in_order_while_its_sender_makes_no_call(void) {
    enum { SENDS = 50 };
    int sender = getpid(), values[SENDS], got;
    MPI_Request requests[SENDS];
    signal(SIGUSR1, count_burst);
    MPI_Bcast(&sender, 1, MPI_INT, 0, WORLD);
    for (int burst = 0; burst < 3; burst++) {
        for (int i = 0; i < SENDS; i++) {
            values[i] = burst * SENDS + i;
            if (rank == 0) MPI_Isend(values + i, 1, MPI_INT, 1, 0, WORLD, requests + i);
            if (rank != 1) continue;
            MPI_Recv(&got, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(got == values[i]);
        }
        if (rank == 1) kill(sender, SIGUSR1);
        while (rank == 0 && bursts_received <= burst) usleep(1000);
        if (rank == 0) MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
    }
}

/* Whether the kernel says that every thread of the process is asleep. */
static int is_asleep(int process) {
    char command[100];
    snprintf(command, sizeof command, "! cut -d' ' -f3 /proc/%d/task/*/stat | grep -qv S", process);
    return system(command) == 0;
}

/* A rank that only spins is never seen asleep, and then this runs into the harness's time limit. */
static void a_waiting_rank_sleeps(void) {
    int process = getpid();
    MPI_Bcast(&process, 1, MPI_INT, 1, WORLD);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    if (rank != 0) return;
    for (int in_a_row = 0; in_a_row < 5;) in_a_row = is_asleep(process) ? in_a_row + 1 : 0;
    MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
}

int main(int argc, char **argv) {
    return run_case(argc, argv, (struct test_case[]){
        CASE(a_matched_probe_hides_its_message_but_does_not_receive_it),
        CASE(requests_outlive_their_communicator_and_datatype), CASE(a_freed_request_goes_on),
        CASE(waitany_takes_whichever_kind_ends), CASE(another_thread_cancels_a_wait), CASE(threads_communicate_at_once),
        CASE(one_thread_waits_for_the_requests_of_all), CASE(a_burst_arrives_in_order_while_its_sender_makes_no_call),
        CASE(a_waiting_rank_sleeps), {0}});
}
