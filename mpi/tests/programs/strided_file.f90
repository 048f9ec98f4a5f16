! Through `use mpi`: the ranks write the rows of a matrix in turn, collectively, and rank 0 reads it back without MPI.
program strided_file
    use mpi
    implicit none
    integer, parameter :: columns = 1000
    integer :: rank, n, file, row_type, unit, i, e
    double precision :: row(columns)
    double precision, allocatable :: matrix(:)

    call MPI_Init(e)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
    call MPI_Comm_size(MPI_COMM_WORLD, n, e)
    row = [(dble(rank + n * i), i = 0, columns - 1)]
    call MPI_Type_create_subarray(2, [n, columns], [1, columns], [rank, 0], MPI_ORDER_FORTRAN, MPI_DOUBLE_PRECISION, row_type, e)
    call MPI_Type_commit(row_type, e)
    call MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL, e)
    call MPI_File_open(MPI_COMM_WORLD, 'matrix.bin', MPI_MODE_CREATE + MPI_MODE_WRONLY, MPI_INFO_NULL, file, e)
    call MPI_File_set_view(file, 0_MPI_OFFSET_KIND, MPI_DOUBLE_PRECISION, row_type, 'native', MPI_INFO_NULL, e)
    call MPI_File_write_all(file, row, columns, MPI_DOUBLE_PRECISION, MPI_STATUS_IGNORE, e)
    call MPI_File_close(file, e)
    call MPI_Finalize(e)
    if (rank /= 0) stop

    allocate(matrix(n * columns))
    open(newunit=unit, file='matrix.bin', access='stream', status='old')
    read(unit) matrix
    close(unit, status='delete')
    if (any(matrix /= [(dble(i), i = 0, n * columns - 1)])) stop 1
    print '(a)', 'passed'
end program
