/* What the test programs share. Each takes the name of one case, and prints "passed" on rank 0 if it gets to its end. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define CASE(name) {#name, name}

static int rank, size, left, right;

struct test_case {
    const char *name;
    void (*run)(void);
};

static void fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: on rank %d, this does not hold: %s\n", file, line, rank, condition);
    exit(3);
}

static inline int class_of(int code) {
    int class;
    MPI_Error_class(code, &class);
    return class;
}

static inline int text_has(int code, const char *part) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_Error_string(code, text, &len);
    return strstr(text, part) != NULL;
}

/* `cases` ends with an empty one. With no argument it lists them. */
static int run_case(int argc, char **argv, const struct test_case *cases) {
    for (; cases->name && (argc < 2 || strcmp(cases->name, argv[1])); cases++)
        if (argc < 2) puts(cases->name);
    if (!cases->name) return argc >= 2;
    int level;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level);
    CHECK(level == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    left = (rank + size - 1) % size, right = (rank + 1) % size;
    cases->run();
    MPI_Finalize();
    if (rank == 0) puts("passed");
    return 0;
}
