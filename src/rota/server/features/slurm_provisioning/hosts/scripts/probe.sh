# Shows whether hosts share a folder. Takes action, probe, owner.
folder=$(dirname "$probe")
case $action in
leave) touch "$probe" || fail "root cannot write in $folder, as it must to make home folders" ;;
find) [ -e "$probe" ] || { ls "$folder" >/dev/null; sleep 3; [ -e "$probe" ]; } || fail "its $folder is not the same folder as $owner's" ;;
remove) rm -f "$probe" ;;
esac
