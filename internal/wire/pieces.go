package wire

import "slices"

// PieceWriter is an io.Writer that sends its bytes in pieces which fit a message.
type PieceWriter func(piece []byte) error

func (send PieceWriter) Write(p []byte) (int, error) {
	for piece := range slices.Chunk(p, DefaultChunkBytes) {
		if err := send(piece); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// PieceReader is an io.Reader of the pieces that messages carry.
type PieceReader struct {
	// Piece is what is left of the last one.
	Piece []byte
	Next  func() ([]byte, error)
	// Err is what Next has failed with.
	Err error
}

func (r *PieceReader) Read(p []byte) (int, error) {
	for len(r.Piece) == 0 {
		if r.Err != nil {
			return 0, r.Err
		}
		r.Piece, r.Err = r.Next()
	}
	n := copy(p, r.Piece)
	r.Piece = r.Piece[n:]
	return n, nil
}
