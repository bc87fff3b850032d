package wire

import (
	"fmt"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// maxParts is the most nested messages and list entries in a request. An empty one takes two bytes on the wire
// and over a hundred once parsed, and unary requests are parsed before their tokens are checked.
const maxParts = 1 << 17

// MessageOf returns the message in what is given to SendMsg or RecvMsg, or nil.
func MessageOf(target any) proto.Message {
	if borrowed, ok := target.(interface{ message() proto.Message }); ok {
		return borrowed.message()
	}
	message, _ := target.(proto.Message)
	return message
}

func (b *Borrowed[M]) message() proto.Message { return b.Message }

func checkParts(encoded []byte, message proto.Message) error {
	if message != nil && len(encoded) > 2*maxParts &&
		countParts(encoded, message.ProtoReflect().Descriptor()) > maxParts {
		return fmt.Errorf("a message has more than %d parts, such as tensors, groups or chunks; use fewer", maxParts)
	}
	return nil
}

// countParts stops at what is malformed, which parsing reports. No request's type contains itself.
func countParts(encoded []byte, kind protoreflect.MessageDescriptor) (parts int) {
	for fields := kind.Fields(); len(encoded) > 0 && parts <= maxParts; {
		number, wireType, length := protowire.ConsumeField(encoded)
		if length < 0 {
			break
		}
		if field := fields.ByNumber(number); field != nil && wireType == protowire.BytesType {
			if nested := field.Message(); nested != nil {
				_, _, tagLength := protowire.ConsumeTag(encoded)
				value, _ := protowire.ConsumeBytes(encoded[tagLength:])
				parts += 1 + countParts(value, nested)
			} else if field.IsList() && field.Kind() == protoreflect.StringKind {
				parts++
			}
		}
		encoded = encoded[length:]
	}
	return parts
}
