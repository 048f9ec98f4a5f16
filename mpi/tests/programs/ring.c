/* 73,000 bytes go round the ring in every send mode and form, sent as one datatype and received as another. */
#include "check.h"

enum { BYTES = 73000, INTS = BYTES / sizeof(int), TYPES = 4, MODES = 4, FORMS = 3 };

typedef int Blocking(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int Requesting(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static MPI_Datatype types[TYPES];
static int outgoing[2 * INTS], incoming[2 * INTS];

/* Where each datatype puts the message's element `i`. */
static int place(int type, int i) {
    int places[TYPES] = {i, 2 * i, INTS - 1 - i, i < 250 ? INTS + i : i - 250};
    return places[type];
}

static void make_types(void) {
    static int backwards[INTS];
    for (int i = 0; i < INTS; i++) backwards[i] = place(2, i);
    MPI_Type_contiguous(INTS, MPI_INT, &types[0]);
    MPI_Type_vector(INTS, 1, 2, MPI_INT, &types[1]);
    MPI_Type_create_indexed_block(INTS, 1, backwards, MPI_INT, &types[2]);
    MPI_Type_create_struct(2, (int[]){250, INTS - 250}, (MPI_Aint[]){BYTES, 0}, (MPI_Datatype[]){MPI_INT, MPI_INT}, &types[3]);
    for (int type = 0; type < TYPES; type++) MPI_Type_commit(&types[type]);
}

static void send_on(int mode, int form, int type) {
    Blocking *blocking[MODES] = {MPI_Send, MPI_Ssend, MPI_Bsend, MPI_Rsend};
    Requesting *immediate[MODES] = {MPI_Isend, MPI_Issend, MPI_Ibsend, MPI_Irsend};
    Requesting *persistent[MODES] = {MPI_Send_init, MPI_Ssend_init, MPI_Bsend_init, MPI_Rsend_init};
    MPI_Request request = MPI_REQUEST_NULL;
    if (form == 0) blocking[mode](outgoing, 1, types[type], right, mode, WORLD);
    else (form == 1 ? immediate : persistent)[mode](outgoing, 1, types[type], right, mode, WORLD, &request);
    if (form == 2) MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    if (form == 2) MPI_Request_free(&request);
}

/* Each rank adds one to every element. */
static void lap(int mode, int form, int sent_as, int received_as) {
    MPI_Request receive;
    MPI_Status status;
    int count, untouched = 0;
    memset(incoming, -1, sizeof incoming);
    MPI_Irecv(incoming, 1, types[received_as], MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
    MPI_Barrier(WORLD); /* a ready send needs its receive */
    if (rank > 0) MPI_Wait(&receive, &status);
    for (int i = 0; i < INTS; i++) outgoing[place(sent_as, i)] = rank ? incoming[place(received_as, i)] + 1 : 100 * i;
    send_on(mode, form, sent_as);
    if (rank == 0) MPI_Wait(&receive, &status);
    MPI_Get_count(&status, MPI_BYTE, &count);
    CHECK(count == BYTES && status.MPI_SOURCE == left && status.MPI_TAG == mode);
    for (int i = 0; i < INTS; i++) CHECK(incoming[place(received_as, i)] == 100 * i + left);
    for (int i = 0; i < 2 * INTS; i++) untouched += incoming[i] == -1;
    CHECK(untouched == INTS);
}

static void every_send_mode(void) {
    static char room[2 * (BYTES + MPI_BSEND_OVERHEAD)];
    make_types();
    MPI_Buffer_attach(room, sizeof room);
    for (int mode = 0; mode < MODES; mode++)
        for (int form = 0; form < FORMS; form++)
            for (int type = 0; type < TYPES; type++) lap(mode, form, type, (type + form) % TYPES);
}

int main(int argc, char **argv) {
    return run_case(argc, argv, (struct test_case[]){CASE(every_send_mode), {0}});
}
