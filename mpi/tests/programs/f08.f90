! Through `use mpi_f08`: array sections, which the bindings turn into datatypes, and reductions of Fortran's own types.
program f08
    use mpi_f08
    implicit none
    integer :: rank, n, left, i
    integer, asynchronous :: sent(10), got(10)
    logical :: is_last
    double precision :: best(2)
    type(MPI_Request) :: requests(2)
    type(MPI_Status) :: statuses(2)

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, n)
    left = mod(rank + n - 1, n)
    sent = [(100 * rank + i, i = 1, 10)]
    got = 0
    call MPI_Irecv(got(2:10:2), 5, MPI_INTEGER, left, 0, MPI_COMM_WORLD, requests(1))
    call MPI_Isend(sent(1:9:2), 5, MPI_INTEGER, mod(rank + 1, n), 0, MPI_COMM_WORLD, requests(2))
    call MPI_Waitall(2, requests, statuses)
    if (statuses(1)%MPI_SOURCE /= left .or. any(got(1:9:2) /= 0)) stop 1
    if (any(got(2:10:2) /= [(100 * left + i, i = 1, 9, 2)])) stop 2

    is_last = rank == n - 1
    call MPI_Allreduce(MPI_IN_PLACE, is_last, 1, MPI_LOGICAL, MPI_LOR, MPI_COMM_WORLD)
    best = [dble(min(rank, 1)), dble(rank)]
    call MPI_Allreduce(MPI_IN_PLACE, best, 1, MPI_2DOUBLE_PRECISION, MPI_MAXLOC, MPI_COMM_WORLD)
    if (.not. is_last .or. any(best /= 1)) stop 3
    call MPI_Finalize()
    if (rank == 0) print '(a)', 'passed'
end program
